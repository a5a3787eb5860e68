"""A policy in the Transformers `Trainer`."""

import copy
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from frameworks import (
    VOCABULARY,
    assert_follows,
    every_policy,
    examples,
    language_model,
    sharp_llama,
    trainer_for,
    weights,
)
from transformers import (
    CLIPConfig,
    CLIPModel,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
)

import halfwise as hw
from halfwise.integrations import prepare_trainer
from halfwise.ops import _linear_loss
from halfwise.runtime import forward_of
from halfwise.training import LossScale

SGD = {"optim": "sgd", "learning_rate": 0.5}


def trained(*args, **kwargs):
    trainer = trainer_for(*args, **kwargs)
    trainer.train()
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@every_policy
def test_it_follows_float32_with_clipping_and_accumulation(policy):
    ours, exact = trained(policy, **SGD), trained(None, **SGD)
    assert_follows(ours.model, exact.model, language_model(), policy)
    assert min(logged(exact, "grad_norm")) > 0.3
    for key in "loss", "grad_norm", "learning_rate":
        assert logged(ours, key) == pytest.approx(logged(exact, key), rel=0.03)
    assert ours.evaluate()["eval_loss"] == pytest.approx(exact.evaluate()["eval_loss"], rel=1e-3)


def test_a_float32_policy_gives_the_trainers_bits():
    assert torch.equal(weights(trained("float32").model), weights(trained(None).model))


@pytest.fixture
def fused_losses(monkeypatch):
    """The calls of the kernel that holds no logits."""
    calls, kernel = [], _linear_loss.linear_loss
    monkeypatch.setattr(_linear_loss, "linear_loss", lambda *a: calls.append(1) or kernel(*a))
    return calls


def test_there_are_no_logits_while_nothing_reads_them(half, fused_losses):
    trainer = trained(half, max_steps=1)
    assert len(fused_losses) == 2
    trainer.evaluate()
    assert len(fused_losses) == 2 + 3
    assert trainer.model(**{k: v[None] for k, v in examples()[0].items()}).logits is not None


def test_whatever_reads_the_logits_gets_them(fused_losses):
    def metrics(prediction):
        return {"words": prediction.predictions.shape[-1]}

    trainer, shapes = trainer_for("bfloat16", given={"compute_metrics": metrics}, max_steps=1), []
    assert trainer.evaluate()["eval_words"] == VOCABULARY
    trainer.model.register_forward_hook(lambda _, args, output: shapes.append(output.logits.shape))
    trainer.train()
    assert shapes == [(3, 11, VOCABULARY)] * 2
    trained("bfloat16", max_steps=1, label_smoothing_factor=0.1)
    assert not fused_losses


@every_policy
def test_a_bad_step_holds_the_weights_and_the_schedule(policy):
    class Spoil(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            seen.append(weights(model))
            if state.global_step == 1:
                model.lm_head.weight.grad[0, 0] = torch.inf

    seen = []
    trainer = trained(policy, given={"callbacks": [Spoil()]}, **SGD)
    assert [torch.equal(a, seen[1]) for a in seen] == [False, True, True, False]
    assert logged(trainer, "learning_rate") == [0.5, 0.375, 0.375, 0.25]


def test_an_overflow_lowers_the_scale():
    trainer = trained("float16", loss_scale=LossScale(initial=2.0**24), max_steps=2)
    assert trainer.optimizer.last_step.scale == 2.0**23
    assert trainer.lr_scheduler.last_epoch == 0
    assert torch.equal(weights(trainer.model), weights(language_model()))


@every_policy
def test_resuming_is_exact(policy):
    options = {"save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-3}
    options["loss_scale"] = LossScale(initial=4.0, growth_interval=3)
    whole = trained(policy, language_model(dropout=0.1), **options)
    resumed = trainer_for(policy, language_model(dropout=0.1), **options)
    resumed.train(resume_from_checkpoint="run/checkpoint-2")
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert resumed.optimizer.last_step == whole.optimizer.last_step


def test_predictions_are_float32_before_any_training(half):
    ours, exact = (trainer_for(p).predict(examples()).predictions for p in (half, None))
    assert ours.dtype == numpy.float32
    assert 0 < numpy.abs(ours - exact).max() < 2 * torch.finfo(half).eps


def test_custom_losses_get_float32_logits():
    def loss(outputs, labels, num_items_in_batch=None):
        types.append(outputs.logits.dtype)
        return F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())

    class Custom(Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss(model(inputs["input_ids"]), inputs["labels"])

    types = []
    trained("float16", given={"compute_loss_func": loss}, max_steps=1)
    trained("float16", kind=Custom, max_steps=1)
    assert types == [torch.float32] * 4


@pytest.mark.parametrize("form", ["model_init", "optimizers", "checkpointing", "twice"])
def test_other_ways_to_train(form):
    def run(policy):
        model, given = language_model(), {}
        if form == "model_init":
            given = {"model_init": lambda: language_model()}
        elif form == "optimizers":
            optimizer = torch.optim.SGD(model.parameters(), 0.5)
            given = {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2))}
        checkpointing = form == "checkpointing"
        trainer = trained(policy, model, given=given, activation_checkpointing=checkpointing, **SGD)
        if form == "twice":
            trainer.train()
        return trainer.model

    policy = hw.Policy("float16", weights="master", modules={"*.mlp": "float32"})
    assert_follows(run(policy), run(None), language_model(), policy)


@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_comes_back_exactly(only_model):
    class Note(TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            saved.append(weights(model))

    saved = []
    options = {"save_strategy": "steps", "save_steps": 1, "save_only_model": only_model}
    options |= {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}
    policy = hw.Policy(weights="master")
    trainer = trained(policy, given={"callbacks": [Note()]}, max_steps=2, **options)
    assert trainer.state.best_global_step == 1
    assert torch.equal(weights(trainer.model), saved[0])


def test_a_trial_of_a_hyperparameter_search_keeps_the_policy():
    trainer = trainer_for("float16", given={"model_init": lambda: language_model()}, max_steps=1)
    trainer.create_accelerator_and_postprocess()  # Each trial begins so.
    trainer.train()
    assert trainer.optimizer.last_step.scale == LossScale().initial
    assert "forward" in vars(trainer.model)


@pytest.mark.parametrize(
    ("mode", "loaded", "is_partial"),
    [
        ("master", torch.float32, False),
        ("float32", torch.bfloat16, False),
        ("float32", torch.bfloat16, True),
        ("stochastic", torch.float32, False),
        ("stochastic", torch.bfloat16, False),
    ],
)
def test_saved_models_load_with_every_digit(mode, loaded, is_partial):
    model = language_model().to(loaded)
    model.config.dtype = loaded
    model.transformer.wte.requires_grad_(not is_partial)
    options = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trained(hw.Policy(weights=mode), model, **options).save_model("saved")
    copy.deepcopy(model).save_pretrained("direct")
    assert not torch.equal(weights(model), weights(model).bfloat16().float())
    for folder in "saved", "run/checkpoint-1", "direct":
        saved = GPT2LMHeadModel.from_pretrained(folder)
        assert saved.dtype == saved.config.dtype == torch.float32
        assert torch.equal(weights(saved), weights(model))


def test_a_pretrained_model_keeps_its_rules_when_it_switches_to_training():
    """Transformers then resets the `forward` of each layer for which the Hub may have a kernel."""
    sharp_llama().save_pretrained("saved")
    policy = hw.Policy(modules={"*.act_fn": "float32"})
    model = hw.prepare(LlamaForCausalLM.from_pretrained("saved"), policy=policy)
    model, ids = pickle.loads(pickle.dumps(model)), torch.arange(32)[None]
    before = model(ids).logits
    for switch in model.train, model.eval, model.reset_kernels:
        switch()
        assert all(map(forward_of, model.modules()))
        assert torch.equal(model(ids).logits, before)


def test_each_part_of_a_saved_config_has_the_right_type():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "dtype": "bfloat16"}
    sizes["num_attention_heads"] = 1
    config = CLIPConfig(text_config=sizes | {"vocab_size": 8}, vision_config=sizes)
    hw.prepare(CLIPModel(config).bfloat16()).save_pretrained("saved")
    assert CLIPConfig.from_pretrained("saved").text_config.dtype == torch.float32
    hw.prepare(CLIPModel(config).bfloat16().requires_grad_(False)).save_pretrained("frozen")
    assert CLIPConfig.from_pretrained("frozen").dtype == torch.bfloat16


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_an_optimizer_that_steps_in_backward_gets_no_overflow(half):
    from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

    model = language_model()
    each = {weight: torch.optim.AdamW([weight], 1e-2) for weight in model.parameters()}

    def step(weight):
        each[weight].step()
        each[weight].zero_grad()

    for weight in each:
        weight.register_post_accumulate_grad_hook(step)
    dummy = LayerWiseDummyOptimizer(optimizer_dict=each)
    given = {"optimizers": (dummy, torch.optim.lr_scheduler.ConstantLR(dummy))}
    options = {"given": given, "gradient_accumulation_steps": 1, "max_steps": 8}
    trainer_for(half, model, LossScale(initial=2.0**20), **options).train()
    steps = {int(optimizer.state[weight]["step"]) for weight, optimizer in each.items()}
    assert weights(model).isfinite().all()
    assert len(steps) == 1
    assert (0 < steps.pop() < 8) == (half == "float16")


@pytest.mark.parametrize("policy", ["float32", "float16"])
def test_the_trainers_own_precision_is_taken_over(policy):
    ours = trainer_for(None, bf16=True)
    ours.evaluate()  # Accelerate wraps the model in autocast now.
    ours.accelerator.scaler = torch.amp.GradScaler("cpu")  # As fp16=True gives it on a GPU.
    prepare_trainer(ours, policy).train()
    assert ours.accelerator.scaler is None
    other = Accelerator(cpu=True)
    assert other.mixed_precision == "bf16"
    assert other.native_amp
    assert torch.equal(weights(ours.model), weights(trained(policy).model))


def test_a_checkpoint_with_a_grad_scaler_resumes():
    stock = trainer_for(None, save_strategy="steps", save_steps=1, max_steps=1)
    stock.train()
    torch.save(torch.amp.GradScaler("cpu").state_dict(), "run/checkpoint-1/scaler.pt")
    ours = trainer_for("float16", fp16=True, max_steps=2)
    assert ours.train(resume_from_checkpoint="run/checkpoint-1").global_step == 2


def test_a_subclass_keeps_the_types_and_policies_of_its_other_models():
    trainer = trainer_for(None)
    trainer.teachers = {
        "large": sharp_llama().bfloat16(),
        "own": hw.prepare(sharp_llama(), policy="float16"),
    }
    trainer.criterion = torch.nn.CrossEntropyLoss()
    policy = hw.Policy(modules={"transformer.h.0": "float32"})
    prepare_trainer(trainer, policy)
    large, own = trainer.teachers.values()
    assert forward_of(large).rules.policy == policy
    assert all(w.dtype == torch.bfloat16 and w.requires_grad for w in large.parameters())
    assert forward_of(own).rules.policy.dtype == torch.float16
    assert forward_of(trainer.criterion) is None


@pytest.mark.parametrize(
    ("option", "message"),
    [("bf16_full_eval", "would round the trained weights"), ("deepspeed", "DeepSpeed.*use FSDP2")],
)
def test_settings_that_cannot_work_are_refused(option, message):
    trainer = trainer_for(None)
    setattr(trainer.args, option, True)
    with pytest.raises(ValueError, match=message):
        prepare_trainer(trainer)
    assert "forward" not in vars(trainer.model)


def test_wrong_calls_are_refused():
    with pytest.raises(ValueError, match="before train"):
        prepare_trainer(trained(None, max_steps=1))
    with pytest.raises(TypeError, match=r"transformers\.Trainer, not .*GPT2LMHeadModel"):
        prepare_trainer(language_model())
