"""LoRA, DoRA and QLoRA, on the real packages."""

import copy
import importlib.util
import sys

import peft
import pytest
import torch
import transformers
from frameworks import VOCABULARY, every_policy, trainer_for
from torch import nn

import halfwise as hw
from halfwise.runtime import forward_of
from halfwise.runtime._scope import OUTPUT_LAYER

IDS = torch.arange(24).view(2, 12) * 7 % VOCABULARY
BITS = {
    4: {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    8: {"load_in_8bit": True},
}
HAS_BITS = importlib.util.find_spec("bitsandbytes") is not None
needs_bits = pytest.mark.skipif(not HAS_BITS, reason="It needs bitsandbytes.")
each_order = pytest.mark.parametrize("is_early", [False, True], ids=["wrapped", "prepared first"])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    if HAS_BITS:
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "kernels", None)  # It would look for one on the Hub.
            importlib.import_module("bitsandbytes")
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, mlp_bias=True, initializer_range=0.1, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)

    def load(dtype=torch.float32, bits=None):
        config = bits and transformers.BitsAndBytesConfig(**BITS[bits])
        options = {"quantization_config": config, "device_map": "cpu"} if bits else {}
        return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=dtype, **options)

    return load


def adapted(model, **options):
    """Return the model with adapters that already change its results."""
    options = {"r": 4, "target_modules": ["v_proj", "up_proj", "down_proj"]} | options
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "magnitude" in name:  # PEFT would work these out in the base's type.
            nn.init.ones_(weight)
        elif "lora_" in name:
            nn.init.normal_(weight, std=0.05)
    return model.train()


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def prepared(base, policy, is_early=False, **options):
    model = adapted(hw.prepare(base, policy=policy) if is_early else base, **options)
    optimizer = torch.optim.SGD(trained(model), 0.1)
    return hw.prepare(model, optimizer, policy=policy, loss_scale=128.0)


def error(actual, exact):
    actual, exact = (
        torch.cat([t.detach().double().flatten() for t in ts]) for ts in (actual, exact)
    )
    return float((actual - exact).norm() / exact.norm())


def assert_matches(model, optimizer, reference, dtype):
    found, exact = (each(IDS, labels=IDS) for each in (model, reference))
    optimizer.backward(found.loss)
    exact.loss.backward()
    bound = 3 * torch.finfo(dtype).eps
    assert bound / 30 < error([found.logits], [exact.logits]) < bound
    assert error(*([w.grad for w in trained(m)] for m in (model, reference))) < bound
    optimizer.step()
    assert optimizer.last_step.applied
    assert {weight.dtype for weight in trained(model)} == {torch.float32}


@each_order
@every_policy
@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_values_and_gradients(load, use_dora, policy, is_early):
    options = {"use_dora": use_dora, "modules_to_save": ["lm_head"]}
    model, optimizer = prepared(load(), policy, is_early, **options)
    model.activation_checkpointing_enable({"use_reentrant": is_early})
    assert_matches(model, optimizer, adapted(load(), **options).double(), policy.dtype)


@needs_bits
@each_order
@pytest.mark.parametrize(
    ("bits", "use_dora", "weights"),
    [(4, False, "stochastic"), (4, True, "master"), (8, False, "float32"), (8, True, "stochastic")],
)
def test_a_quantised_base(load, bits, use_dora, weights, is_early):
    policy, base = hw.Policy(weights=weights), load(torch.bfloat16, bits)
    model, optimizer = prepared(base, policy, is_early, use_dora=use_dora)
    model.activation_checkpointing_enable()
    reference = adapted(load(bits=bits), use_dora=use_dora)
    assert_matches(model, optimizer, reference, torch.bfloat16)
    assert base.model.layers[0].mlp.up_proj.weight.itemsize == 1


@needs_bits
@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_four_bit_base_trains_after_it_was_evaluated(load, is_prepared):
    base = hw.prepare(load(bits=4)) if is_prepared else load(bits=4)
    with torch.no_grad():
        base.eval()(IDS)
    model, optimizer = prepared(base, "bfloat16")
    assert_matches(model, optimizer, adapted(load(bits=4)), torch.bfloat16)


@needs_bits
@pytest.mark.parametrize("bits", BITS)
def test_a_quantised_layer_keeps_its_trained_bias_in_float32(load, bits):
    model, optimizer = prepared(load(torch.bfloat16, bits), "bfloat16", bias="all")
    assert_matches(model, optimizer, adapted(load(bits=bits), bias="all"), torch.bfloat16)
    before = [weight.clone() for weight in trained(model)]
    model(IDS)
    torch.testing.assert_close(trained(model), before, rtol=0, atol=0)


@every_policy
@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_a_half_base_stays_at_two_bytes(load, policy, use_dora):
    model, optimizer = prepared(load(torch.bfloat16), policy, use_dora=use_dora, lora_dropout=0.1)
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        optimizer.backward(model(IDS, labels=IDS).loss)
    optimizer.step()
    assert {weight.dtype for weight in frozen} == {torch.bfloat16}
    assert not any(vars(weight.untyped_storage()) for weight in frozen)
    if policy.dtype == torch.bfloat16:
        matrices = {t.data_ptr() for t in saved if sorted(t.shape) == [64, 128]}
        assert len(matrices) == 3
        assert matrices <= {weight.data_ptr() for weight in frozen}


def result_types(model):
    types = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda m, x, y, n=name: types.update({n: y.dtype}))
    model(IDS)
    return types


@pytest.mark.parametrize("order", ["before", "after", "both", "block"])
def test_module_patterns_reach_through_the_wrappers(load, order):
    policy = hw.Policy(modules={"model.layers.0.mlp.up_proj": "float32", "lm_head": "float32"})
    base = hw.prepare(load(), policy=policy) if order in ("before", "both") else load()
    model = adapted(base, modules_to_save=["lm_head"])
    if order in ("after", "both"):
        hw.prepare(model, policy=policy)
    with hw.autocast(policy if order == "block" else "bfloat16"):
        types = result_types(model)
    wide = {name for name, dtype in types.items() if dtype == torch.float32}
    assert wide == {name for name in types if "up_proj" in name or "lm_head" in name}
    assert len(wide) == 4


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({}, {"lm_head"}),
        ({"target_modules": ["lm_head"]}, {"lm_head.base_layer", "lm_head.lora_B.default"}),
        (
            {"modules_to_save": ["lm_head"]},
            {"lm_head.original_module", "lm_head.modules_to_save.default"},
        ),
    ],
)
def test_output_layers_are_still_found(load, options, layers):
    model = hw.prepare(adapted(load(), **options)).get_base_model()
    linear = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    assert {name for name, m in linear.items() if forward_of(m).rule == OUTPUT_LAYER} == layers


@each_order
@pytest.mark.parametrize("weights", ["float32", "master"])
def test_disabling_saving_and_merging(load, weights, is_early, tmp_path):
    policy = hw.Policy(weights=weights)
    model, optimizer = prepared(load(), policy, is_early, modules_to_save=["lm_head"])
    optimizer.backward(model(IDS, labels=IDS).loss)
    optimizer.step()
    logits = model.eval()(IDS).logits
    with model.disable_adapter():
        assert torch.equal(model(IDS).logits, hw.prepare(load(), policy=policy)(IDS).logits)
    model.save_pretrained(tmp_path / "adapter")
    plain = peft.PeftModel.from_pretrained(load(), tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(hw.prepare(load(), policy=policy), tmp_path / "adapter")
    assert torch.equal(loaded(IDS).logits, logits)
    merged, exact = model.merge_and_unload(), plain.merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), exact.state_dict(), rtol=0, atol=0)
    assert torch.equal(merged(IDS).logits, hw.prepare(exact, policy=policy)(IDS).logits)
    assert torch.equal(copy.deepcopy(merged)(IDS).logits, exact(IDS).logits)


def test_a_trainer_follows_the_float32_run(load):
    def update(policy, dtype):
        model = adapted(load(dtype))
        start = [weight.clone() for weight in trained(model)]
        options = {"optim": "sgd", "learning_rate": 0.1, "activation_checkpointing": True}
        trainer_for(policy, model, max_steps=2, **options).train()
        assert {weight.dtype for weight in trained(model)} == {torch.float32}
        return [after - before for after, before in zip(trained(model), start, strict=True)]

    found = update(hw.Policy(weights="stochastic"), torch.bfloat16)
    assert error(found, update(None, torch.float32)) < 0.03
