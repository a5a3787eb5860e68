"""Policies under `torch.compile`."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise._core import tensors_in

WAYS = ["prepared", "prepared, in a function", "autocast inside", "autocast outside"]


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def under(way, model, policy, compile=compiled):
    """Return the model under the policy, with `compile` applied where `way` says."""
    if way == "autocast outside":
        return hw.autocast(policy)(compile(model))
    if way == "autocast inside":

        def run(*inputs):
            with hw.autocast(policy):
                return model(*inputs)

        return compile(run)
    hw.prepare(model, policy=policy)
    return compile(model if way == "prepared" else lambda *inputs: model(*inputs))


def results(run, model, *inputs):
    output = run(*inputs)
    seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [output, *torch.autograd.grad(output, list(model.parameters()), seed.to(output.dtype))]


def error(actual, exact):
    actual, exact = (torch.cat([t.detach().double().flatten() for t in r]) for r in (actual, exact))
    return float((actual - exact).norm() / exact.norm())


def assert_as_right_as_eager(way, model, policy, x, compile=compiled):
    wide, eager = copy.deepcopy(model).double(), copy.deepcopy(model)
    exact = results(wide, wide, x.double() if x.is_floating_point() else x)
    expected = results(under(way, eager, policy, lambda f: f), eager, x)
    run = under(way, model, policy, compile)
    actual = results(run, model, x)
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    assert error(actual[:1], exact[:1]) < 1.5 * error(expected[:1], exact[:1])
    assert error(actual[1:], exact[1:]) < 1.5 * error(expected[1:], exact[1:])
    for buffer, other in zip(model.buffers(), eager.buffers(), strict=True):
        torch.testing.assert_close(buffer, other, rtol=1e-3, atol=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        run(x)
    assert not torch.is_autocast_enabled("cpu")


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))


def convolutions():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))


class Island(nn.Linear):
    def forward(self, x):
        y = F.layer_norm(super().forward(x), (8,))
        with torch.autocast("cpu", enabled=False):
            return (y.float() @ self.weight).sum() * 1e6


@pytest.mark.parametrize("way", WAYS)
def test_an_island_equals_eager_in_backward_too(way):
    model, x = Island(8, 8), torch.randn(4, 8) / 1000

    def gradient(run):
        output = run(x)
        return output, torch.autograd.grad(output * 2.0**-24, model.weight)

    expected = gradient(hw.autocast("float16")(model))
    run = under(way, model, hw.Policy("float16", outputs="half"))
    torch.testing.assert_close(gradient(run), expected, rtol=0, atol=0)


@pytest.mark.parametrize("way", WAYS)
def test_a_float32_module_has_a_float32_backward(way):
    model, x = mlp(), torch.randn(8, 16)
    wide = copy.deepcopy(model).double()
    policy = hw.Policy("float16", modules={"0": "float32", "2": "float32"})
    actual = results(under(way, model, policy), model, x)
    assert error(actual, results(wide, wide, x.double())) < 1e-6


def test_a_transformer(half):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    way = "prepared" if half == torch.float16 else "autocast outside"
    assert_as_right_as_eager(way, nn.TransformerEncoder(layer, 1), half, torch.randn(4, 6, 16))


@pytest.mark.parametrize("weights", ["float32", "master"])
def test_convolutions_and_batch_norm(weights):
    policy = hw.Policy("float16", weights=weights)
    assert_as_right_as_eager("prepared", convolutions(), policy, torch.randn(4, 2, 8, 8))


def test_gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, x = transformers.GPT2LMHeadModel(config).eval(), torch.randint(64, (4, 8))
    model.loss_type = "ForCausalLM"  # Otherwise it logs a warning, which breaks the graph.
    wide = copy.deepcopy(model).double()
    exact = results(lambda: wide(x, labels=x).loss, wide)
    run = compiled(hw.prepare(model, policy="bfloat16"))
    actual = results(lambda: run(x, labels=x).loss, model)
    expected = results(lambda: model(x, labels=x).loss, model)
    assert error(actual[1:], exact[1:]) < 1.5 * error(expected[1:], exact[1:])
    assert abs(actual[0] / exact[0] - 1) < 1e-3


@dataclasses.dataclass(frozen=True)
class Record:
    logits: torch.Tensor
    states: tuple


def model_output():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    return lambda y: outputs.CausalLMOutput(logits=y, hidden_states=(y, y))


Pair = collections.namedtuple("Pair", "logits count")
CONTAINERS = {
    "dict": lambda: lambda y: {"logits": y, "more": [y, None]},
    "OrderedDict": lambda: lambda y: collections.OrderedDict(logits=y),
    "tuple": lambda: lambda y: (y, [y], 1),
    "namedtuple": lambda: lambda y: Pair(y, 1),
    "dataclass": lambda: lambda y: Record(y, (y,)),
    "ModelOutput": model_output,
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_compiled_caller_gets_float32_results_in_any_container(name):
    pack = CONTAINERS[name]()

    class Model(nn.Linear):
        def forward(self, x):
            return pack(super().forward(x))

    model, x = hw.prepare(Model(4, 4), policy=hw.Policy(outputs="half")), torch.randn(2, 4)
    actual, expected = compiled(lambda x: model(x))(x), model(x)
    assert type(actual) is type(expected)
    assert {tensor.dtype for tensor in tensors_in(actual)} == {torch.float32}
    torch.testing.assert_close(tensors_in(actual), tensors_in(expected))


ROWS = torch.zeros(5000, dtype=torch.long)
CLASSES = torch.arange(4)
SUMS = {
    "embedding": lambda x: F.embedding(ROWS, x[:, :8]),
    "indexing": lambda x: x[:, :8][ROWS],
    "softmax": lambda x: x.softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "cross_entropy": lambda x: F.cross_entropy(x, CLASSES, reduction="none"),
    "product": lambda x: x[:2] @ x[2:].T,
    "functional": lambda x: hw.functional.log_softmax(x, temperature=2.0),
}


def assert_one_rounding(function, half, **options):
    x = torch.randn(4, 3000).to(half).requires_grad_()
    wide = x.detach().double().requires_grad_()
    outputs = compiled(hw.autocast(half)(function), **options)(x), function(wide)
    seed = (torch.rand(outputs[0].shape) + 0.5).to(half)
    (grad,), (exact,) = map(torch.autograd.grad, outputs, (x, wide), (seed, seed.double()))
    assert roundings(*outputs, half) < 1.5
    assert roundings(grad, exact, half) < 1.5


@pytest.mark.parametrize("name", SUMS)
def test_sums_round_once(name, half):
    assert_one_rounding(SUMS[name], half)


def test_inductor_sums_an_embeddings_gradient_in_float32():
    assert_one_rounding(SUMS["embedding"], torch.bfloat16, backend="inductor")


@pytest.mark.parametrize("way", ["autocast inside", "autocast outside"])
def test_each_policy_gets_its_own_graph(way):
    def types(x):
        return (x @ x).relu()

    def inside(policy, x):
        with hw.autocast(policy):
            return types(x)

    run = compiled(inside if way == "autocast inside" else types)
    policies = {
        hw.Policy("float16"): torch.float16,
        hw.Policy("float16", ops={"relu": "float32"}): torch.float32,
        hw.Policy("bfloat16"): torch.bfloat16,
        hw.Policy("bfloat16", ops={"matmul": lambda *_: "follow"}): torch.float32,
    }
    x = torch.randn(4, 4)
    for stance in ("default", "fail_on_recompile"):
        for policy, dtype in policies.items():
            equal = policy.replace()
            with torch.compiler.set_stance(stance):
                result = run(equal, x) if way == "autocast inside" else hw.autocast(equal)(run)(x)
            assert result.dtype == dtype
    if way == "autocast outside":
        assert run(x).dtype == torch.float32


@pytest.mark.parametrize("is_prepared", [True, False])
def test_blocks_that_are_compiled_apart_keep_their_own_rules(is_prepared):
    model = nn.ModuleList(Block() for _ in range(4))
    model.forward = lambda x: [block(x).dtype for block in model]
    policy = hw.Policy("float16", modules={"2.linear": "float32"}, outputs="half")
    if is_prepared:
        hw.prepare(model, policy=policy)
    for block in model:
        block.compile(fullgraph=True, backend="aot_eager")
    with hw.autocast(policy):
        types = model(torch.randn(2, 4))
    assert types == [torch.float16, torch.float16, torch.float32, torch.float16]


def test_a_model_that_is_prepared_again_gets_a_new_graph():
    model = nn.Sequential(Block())
    run = hw.autocast("float16")(compiled(lambda x: model(x)))
    for dtype in (torch.bfloat16, torch.float32):
        hw.prepare(model, policy=hw.Policy(dtype, outputs="half"))
        assert run(torch.randn(2, 4)).dtype == dtype


def test_a_policy_can_be_made_in_compiled_code():
    def run(x):
        with hw.autocast(hw.Policy("bfloat16", modules={"0": "float32"})):
            return model(x), x @ x

    model = nn.Sequential(Block())
    assert [y.dtype for y in compiled(run)(torch.randn(4, 4))] == [torch.float32, torch.bfloat16]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x)


class Broken(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        torch._dynamo.graph_break()
        return self[2](self[1](x)) @ x[:4]


@pytest.mark.parametrize("way", WAYS)
def test_a_graph_break_keeps_the_policy(way):
    policy = hw.Policy("bfloat16", modules={"2": "float32"})
    partly = lambda function: compiled(function, fullgraph=False)  # noqa: E731
    assert_as_right_as_eager(way, Broken(*mlp()), policy, torch.randn(8, 16), partly)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


@pytest.mark.parametrize("way", ["prepared", "autocast inside"])
def test_rules_reach_into_a_checkpoint(way):
    model, x = Checkpointed(mlp()), torch.randn(8, 16)
    wide = copy.deepcopy(model).double()
    policy = hw.Policy("bfloat16", modules={"0.0": "float32", "0.2": "float32"})
    actual = results(under(way, model, policy), model, x)
    assert error(actual, results(wide, wide, x.double())) < 1e-6


def test_rules_reach_into_the_branches_of_cond():
    def branch(x):
        return torch.cond(x.sum() > 0, lambda y: y @ y, lambda y: y @ -y, (x,))

    run = hw.autocast(hw.Policy(ops={"matmul": "float32"}))(branch)
    x = torch.randn(4, 4)
    assert run(x).dtype == compiled(run)(x).dtype == torch.float32


def test_a_gradient_transform_runs_outside_the_graph():
    gradient = torch.func.grad(lambda x: (x @ x).sin().sum())
    run, x = hw.autocast(hw.Policy(ops={"matmul": "float32"}))(gradient), torch.randn(4, 4)
    assert error([compiled(run, fullgraph=False)(x)], [gradient(x.double())]) < 1e-6


def test_padding_keeps_its_type():
    run = hw.autocast("float16")(lambda x: F.pad(x @ x, (1, 1), "reflect"))
    assert compiled(run)(torch.randn(4, 4)).dtype == torch.float16


def test_masks_and_writes_with_dynamic_shapes():
    def masked(x, fill):
        scores = (x @ x.T).masked_fill(torch.ones(len(x), len(x), dtype=torch.bool), fill)
        out = torch.zeros(len(x), len(x))
        out[torch.arange(2, len(x))] = scores.softmax(1)[2:]
        return torch.index_put_(out, (torch.arange(2),), scores.softmax(1)[:2])

    run = compiled(hw.autocast("float16")(masked), dynamic=True)
    for size, fill in ((4, -1e9), (8, -2e9)):
        assert torch.equal(run(torch.randn(size, 3), fill).sum(1), torch.ones(size))


def test_a_strict_policy_raises():
    def mixed(x):
        return torch.cat([x @ x, x])

    with pytest.raises(Exception, match="cat got float16 and float32"):
        compiled(hw.autocast(hw.Policy("float16", strict=True))(mixed))(torch.randn(2, 2))
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("way", ["model", "function"])
@pytest.mark.parametrize("weights", ["float32", "master"])
def test_training_skips_a_bad_batch_and_its_statistics(way, weights):
    policy = hw.Policy("float16", weights=weights)
    model = nn.Sequential(convolutions(), nn.Flatten(), nn.Linear(36, 3))
    wide = copy.deepcopy(model).double()
    reference = torch.optim.SGD(wide.parameters(), 0.05)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    model, optimizer = hw.prepare(model, optimizer, policy=policy, loss_scale=128)
    inner = compiled(model) if way == "model" else model

    def loss_of(x, y):
        with hw.autocast("float16"):
            return F.cross_entropy(inner(x), y)

    run = compiled(loss_of) if way == "function" else loss_of
    for step in range(4):
        optimizer.zero_grad()
        reference.zero_grad()
        before = copy.deepcopy(model.state_dict())
        for part in range(2):
            x, y = torch.randn(8, 2, 8, 8), torch.randint(3, (8,))
            with torch.compiler.set_stance("fail_on_recompile" if step or part else "default"):
                optimizer.backward(run(x * 1e6 if (step, part) == (2, 0) else x, y))
            if step != 2:
                F.cross_entropy(wide(x.double()), y).backward()
        optimizer.step()
        reference.step()
        assert optimizer.last_step.applied == (step != 2)
        if step == 2:
            torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert error(model.parameters(), wide.parameters()) < 5e-3
    assert error(model.buffers(), wide.buffers()) < 1e-3


@pytest.mark.parametrize("way", ["model", "whole step"])
def test_half_weights_compile_while_they_hold_float32_gradients(way):
    def train(compile):
        torch.manual_seed(0)
        model = nn.Linear(16, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer = hw.prepare(model, optimizer, policy=hw.Policy(weights="master"))
        run = compile(model) if way == "model" else model

        def step(x):
            optimizer.backward(run(x).square().mean())
            optimizer.step()

        step = compile(step, fullgraph=False) if way == "whole step" else step
        for size in (8, 5):  # The second size is compiled with the first's gradients in place.
            step(torch.randn(size, 16))
        return model.weight, model.weight.grad

    stock = torch._subclasses.meta_utils.safe_grad
    assert error(train(compiled), train(lambda function, **_: function)) < 1e-3
    assert torch._subclasses.meta_utils.safe_grad is stock
