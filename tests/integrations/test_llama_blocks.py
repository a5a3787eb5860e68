"""Transformers' RMS norms run on our kernel, and a Llama saves little for backward."""

import copy
import functools
import importlib
import pickle

import pytest
import torch
from frameworks import Record, llama
from rounding import roundings, worst_roundings
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import halfwise as hw

NORMS = {
    "llama": "LlamaRMSNorm",
    "qwen3": "Qwen3RMSNorm",
    "gemma": "GemmaRMSNorm",
    "gemma4": "Gemma4RMSNorm",
    "olmo2": "Olmo2RMSNorm",
    "llama4": "Llama4TextRMSNorm",
    "t5": "T5LayerNorm",
}


def norm_of(name, kind=None):
    home = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    norm = (kind or getattr(home, NORMS[name]))(40, eps=0.25)
    norm.weight.data = torch.randn(40).bfloat16().float()
    return norm


def fuses(module, *args, **kwargs):
    with Record() as seen:
        module(*args, **kwargs)
    return "norm_forward" in seen.kernels


@pytest.mark.parametrize("name", NORMS)
def test_a_float32_stream_keeps_its_digits(name):
    stock = norm_of(name)
    ours, x = hw.prepare(copy.deepcopy(stock)), torch.randn(3, 5, 40, requires_grad=True)
    assert fuses(ours, x)

    def derivatives(norm):
        y = norm(x)
        first = torch.autograd.grad(y.sin().sum(), (x, norm.weight), create_graph=True)
        return y, first, torch.autograd.grad(first[0].square().sum(), (x, norm.weight))

    torch.testing.assert_close(derivatives(ours), derivatives(stock), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_a_half_input_is_rounded_once(name, half):
    norm = hw.prepare(norm_of(name), policy=half)

    def run(x, weight):
        if x.dtype == torch.float64:
            return x * (x.square().mean(-1, True) + 0.25).rsqrt() * (weight + (name == "gemma"))
        return torch.func.functional_call(norm, {"weight": weight}, x)

    inputs = torch.randn(30, 40), torch.randn(40)
    assert max(worst_roundings(run, inputs, half, hw.autocast(half), mixed=[1])) < 1.2


def variant(body):
    """Return a subclass with this `forward`, as if a model had brought it along."""
    names = {"torch": torch, "__name__": "transformers_modules.some_model"}
    exec(f"def forward(self, x):\n    e = self.variance_epsilon\n    {body}", names)
    return type("SomeRMSNorm", (LlamaRMSNorm,), {"forward": names["forward"]})


PLAIN = "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + e) * self.weight"


@pytest.mark.parametrize(
    "body",
    [
        f"return {PLAIN} * 2",
        f"return {PLAIN} * self.weight",
        f"return {PLAIN.replace('-1', '-2')}",
        f"return {PLAIN.replace('+ e)', ') + e')}",
        f"return {PLAIN.replace('self.weight', '(2 + self.weight)')}",
        f"self.calls = 1; return {PLAIN}",
        f"return {PLAIN} if torch.is_grad_enabled() else x",
        f"return x if self.training is True else {PLAIN}",
        f"return x if x.shape[0] == 3 else {PLAIN}",
        f"return ({PLAIN}).to(torch.float16)",
        f"return ({PLAIN}).to(torch.float16).float()",
    ],
)
def test_a_norm_that_differs_runs_as_written(body):
    x = torch.randn(3, 5, 40)
    assert fuses(hw.prepare(norm_of("llama", variant(f"return {PLAIN}"))), x)
    assert not fuses(hw.prepare(norm_of("llama", variant(body))), x)


def test_changes_after_prepare_are_followed(monkeypatch):
    norm, x = hw.prepare(norm_of("gemma4")), torch.randn(3, 40)

    def check(is_fused):
        assert fuses(norm, x) == is_fused
        torch.testing.assert_close(norm(x), type(norm).forward(norm, x))

    norm.variance_epsilon, norm.weight = 2.0, nn.Parameter(torch.randn(40))
    check(True)
    for owner, name, value in [
        (norm, "with_scale", False),
        (type(norm), "_norm", lambda self, x: x),
        (type(norm), "forward", lambda self, x: x),
        (norm, "_norm", lambda x: x),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            check(False)
    norm.weight = nn.Parameter(torch.randn(3, 40))
    check(False)


def test_what_asks_for_the_stock_code_gets_it():
    stock, x = norm_of("llama"), torch.randn(3, 40)
    for policy in "float32", hw.Policy(strict=True), hw.Policy(ops={"rsqrt": "float32"}):
        assert torch.equal(hw.prepare(copy.deepcopy(stock), policy=policy)(x), stock(x))
    norm = hw.prepare(copy.deepcopy(stock))
    assert torch.equal(norm(x.double()), stock(x.double()))
    with hw.autocast(enabled=False):
        assert not fuses(norm, x)
    assert torch.equal(norm(hidden_states=x), stock(x))
    assert not fuses(hw.unprepare(norm), x)


def test_a_forward_that_was_reset_is_still_fused():
    norm = norm_of("llama")
    norm.forward = norm.forward  # As Transformers does when it chooses kernels.
    assert fuses(hw.prepare(norm), torch.randn(3, 40))


def test_a_module_rule_holds():
    model = nn.Sequential(norm_of("llama"))
    hw.prepare(model, policy=hw.Policy(modules={"0": "float32"}))
    with hw.autocast():
        assert model(torch.randn(3, 40).bfloat16()).dtype == torch.float32


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
def test_the_result_has_the_stock_layout(order):
    stock, x = norm_of("gemma"), torch.randn(2, 3, 40, 40).permute(order)
    result, wanted = hw.prepare(copy.deepcopy(stock))(x), stock(x)
    torch.testing.assert_close(result, wanted, check_stride=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weight(clone):
    other, x = clone(hw.prepare(norm_of("llama"))), torch.randn(3, 40)
    other.weight.data.zero_()
    assert fuses(other, x)
    assert not other(x).any()


def saved_bytes(model, context, ids):
    """Count the distinct storages that grow with the tokens."""
    storages = {}

    def note(tensor):
        if tensor.numel() % ids.numel() == 0:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), context:
        result = model.model(ids, use_cache=False)
    del result
    return sum(storages.values())


@pytest.mark.tiny
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_a_llama_saves_far_less_than_under_autocast(activation, device):
    model, ids = llama(hidden_act=activation), torch.randint(90, (3, 37))
    theirs = saved_bytes(model, torch.autocast(device, torch.bfloat16), ids)
    assert saved_bytes(hw.prepare(model), hw.autocast(), ids) < 0.66 * theirs


def gradients(model, ids):
    loss = model(ids, labels=ids, use_cache=False).loss
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])


@pytest.mark.tiny
def test_a_checkpoint_changes_no_bit_and_the_error_is_that_of_half_products():
    model, ids = llama().train(), torch.randint(90, (3, 11))
    exact = gradients(copy.deepcopy(model).double(), ids)
    found = [gradients(hw.prepare(model), ids), gradients(model, ids)]
    for layer in model.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    assert all(torch.equal(gradients(model, ids), each) for each in found)
    assert roundings(found[0], exact, torch.bfloat16) < 4


def test_transforms_and_the_compiler_agree_with_eager_code():
    mlp = llama(hidden_size=40).model.layers[0].mlp
    model = hw.prepare(nn.Sequential(norm_of("gemma4"), mlp, norm_of("llama")))
    x = torch.randn(4, 5, 40, requires_grad=True)
    (wanted,) = torch.autograd.grad(model(x).sum(), x)
    compiled = torch.compile(lambda x: model(x), backend="aot_eager", fullgraph=True)
    by_sample = torch.vmap(torch.func.grad(lambda x: model(x).sum()))(x)
    for found in torch.autograd.grad(compiled(x).sum(), x)[0], by_sample:
        assert roundings(found, wanted, torch.bfloat16) < 3


def test_the_audit_finds_nothing_in_a_healthy_llama():
    model, ids = hw.prepare(llama()), torch.randint(90, (2, 9))
    wanted = gradients(model, ids)
    with hw.audit() as report:
        assert torch.equal(gradients(model, ids), wanted)
    assert not report.findings
