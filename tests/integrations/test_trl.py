"""A policy in TRL's trainers."""

import copy
import math

import pytest
import torch
from frameworks import assert_follows, sharp_llama, tokenizer, trl_trainer, weights
from peft import LoraConfig
from trl.trainer.utils import add_fused_lm_head

import halfwise as hw
from halfwise.integrations import prepare_trainer
from halfwise.runtime import forward_of

MASTER, STOCHASTIC = hw.Policy(weights="master"), hw.Policy(weights="stochastic")
FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
SGD = {"optim": "sgd", "learning_rate": 0.05}
SAMPLING = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}


def first_step(trainer):
    trainer.train()
    return trainer.state.log_history[0]


def assert_no_margin(log):
    assert log["rewards/chosen"] == log["rewards/rejected"] == 0


@pytest.mark.parametrize(
    ("policy", "loaded"),
    [
        ("bfloat16", torch.float32),
        ("float16", torch.bfloat16),
        (MASTER, torch.bfloat16),
        (STOCHASTIC, torch.float32),
    ],
)
def test_a_model_has_no_margin_over_itself(policy, loaded):
    model = sharp_llama().to(loaded)
    reference = copy.deepcopy(model).requires_grad_(False)
    log = first_step(trl_trainer("DPO", policy, model, {"ref_model": reference}, max_steps=1))
    assert_no_margin(log)
    assert log["loss"] == pytest.approx(math.log(2))
    assert not any(weight.requires_grad for weight in reference.parameters())


def test_the_reference_may_be_the_disabled_adapter():
    given = {"peft_config": LoraConfig(target_modules="all-linear")}
    trainer = trl_trainer("DPO", MASTER, sharp_llama().bfloat16(), given, **SGD)
    assert_no_margin(first_step(trainer))
    assert trainer.evaluate()["eval_rewards/margins"] > 0


@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_precomputed_references_are_the_policys(name):
    trainer = trl_trainer(name, None, precompute_ref_log_probs=True, max_steps=1)
    trainer.eval_dataset = {"some": trainer.eval_dataset}
    scores = prepare_trainer(trainer, "float16").evaluate()
    assert scores["eval_some_rewards/chosen"] == scores["eval_some_rewards/rejected"] == 0
    assert first_step(trainer)["rewards/chosen"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("policy", [MASTER, STOCHASTIC])
def test_a_synced_reference_takes_small_steps(policy):
    options = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.01}
    given = {"ref_model": sharp_llama()}
    trainer = trl_trainer("DPO", policy, given=given, max_steps=1, learning_rate=0.02, **options)
    start = weights(trainer.ref_model)
    trainer.train()
    gap, move = weights(trainer.model) - start, weights(trainer.ref_model) - start
    assert float(move @ gap / (gap @ gap)) == pytest.approx(0.01, rel=0.1)
    trainer.ref_model.load_state_dict(trainer.model.state_dict())
    assert trainer.evaluate()["eval_rewards/margins"] == 0


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_online_trainers_run_their_reference_and_reward_models_under_the_policy(name):
    sharp_llama().save_pretrained("start")
    judge = sharp_llama("ForSequenceClassification", num_labels=1).bfloat16()
    judge.config._name_or_path = "judge"
    given = {"reward_funcs": judge, "reward_processing_classes": tokenizer()}
    trainer = trl_trainer(name, "float16", "start", given, **SAMPLING)
    log = first_step(trainer)
    assert log["kl"] == 0
    assert log["grad_norm"] > 0
    assert forward_of(judge).rules.policy.dtype == torch.float16
    assert forward_of(judge).custom is None
    assert judge.dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["SFT", "KTO", "Reward", "Distillation"])
def test_it_follows_float32(name):
    def start():
        return (
            sharp_llama("ForSequenceClassification", num_labels=1)
            if name == "Reward"
            else sharp_llama()
        )

    def run(policy, **options):
        given = {"ref_model": sharp_llama()} if name == "KTO" else {}
        if name == "Distillation":
            given = {"teacher_model": sharp_llama(hidden_size=16)}
            options |= {"max_completion_length": 4, "top_k": 1}
        trainer = trl_trainer(name, policy, start(), given, **SGD, **options)
        trainer.train()
        return trainer.model

    policy = hw.Policy("float16", weights="master")
    assert_follows(run(policy), run(None, bf16=False), start(), policy)


def scores(model):
    """Return all that TRL's fused output layer computes, and its weight's gradient."""
    ids = torch.randint(32, (4, 64), generator=torch.Generator().manual_seed(0))
    outputs = model(ids, labels=ids.masked_fill(ids < 4, -100), fused_lm_head=True)
    (outputs.log_probs.sum() + outputs.entropy.sum()).backward()
    return {name: outputs[name].detach() for name in FIELDS} | {"grad": model.lm_head.weight.grad}


def with_head(settings):
    """Return a model with large logits, whose output layer's operands are exact in bfloat16."""
    model = sharp_llama(num_hidden_layers=0, **settings)
    model.model.norm = torch.nn.Identity()
    model.lm_head = torch.nn.Linear(32, 40)
    with torch.no_grad():
        model.lm_head.weight.mul_(16).add_(4)
    add_fused_lm_head(model, temperature=0.7, outputs=FIELDS)
    return model.bfloat16().float()


@pytest.mark.parametrize(
    ("policy", "settings"),
    [
        (hw.Policy(), {}),
        (MASTER, {"final_logit_softcapping": 30.0, "logit_scale": 1.5, "unpadded_vocab_size": 32}),
        (hw.Policy(outputs="half", modules={"lm_head": "float32"}), {"logit_scale": 1.5}),
    ],
)
def test_the_fused_output_layer_does_not_round_its_logits(policy, settings):
    exact, ours = (
        scores(with_head(settings).double()),
        scores(hw.prepare(with_head(settings), policy=policy)),
    )
    rounded = scores(hw.prepare(with_head(settings), policy=hw.Policy(outputs="half")))

    def error(found, name):
        return (found[name].double() - exact[name].double()).abs().max()

    for name in "log_probs", "entropy", "log_sum_sq_probs":
        assert error(ours, name) < 2e-3 < 0.02 < error(rounded, name)
    assert error(ours, "mean_logits") < 0.05
    assert error(ours, "grad") < 2**-7 * exact["grad"].abs().max()
    assert (ours["is_top1"] != exact["is_top1"]).sum() <= 1 < exact["is_top1"].sum()


def test_the_fused_output_layer_is_trls_own_after_unprepare():
    model = with_head({})
    stock = model.forward
    assert hw.unprepare(hw.prepare(hw.prepare(model))).forward == stock
