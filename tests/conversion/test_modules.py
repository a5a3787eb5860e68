"""Converting modules and exported programs."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import halfwise as hw
from halfwise.policy import When

BOUNDS = {torch.float16: 3e-3, torch.bfloat16: 2.5e-2}


class Net(nn.Module):
    """Two linear layers, `a` and `b`, and any others, under a function."""

    def __init__(self, function, **others):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(16, 16), nn.Linear(16, 16), function
        for name, other in others.items():
            setattr(self, name, other)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def error(result, model, *args):
    wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args)
    with torch.no_grad():
        got, exact = result.model(*copy.deepcopy(args)), copy.deepcopy(model).double()(*wide)
    pairs = zip(tree_leaves(got), tree_leaves(exact), strict=True)
    return torch.stack([(a.double() - b).norm() / b.double().norm() for a, b in pairs]).max().item()


def product_types(module, *args):
    found = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__ in ("mm", "addmm", "bmm", "convolution"):
                found.append(args[1].dtype)
            return func(*args, **kwargs or {})

    with Watch():
        module(*args)
    return found


def in_place(net, x):
    h = net.a(x)
    part = h[:, :4]
    part.exp_()
    h[:, 8] += x[:, 0]
    return net.b(h.relu_())


def island(net, x):
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        h = net.a(x).to(x.dtype).softmax(-1)
    return net.b(h.type_as(x))


def factories(net, x):
    h = net.a(x)
    extra = torch.ones_like(h) + h.new_full((1,), 2.0) + torch.zeros(16, device=x.device)
    return net.b(h * (x > 0).to(x.dtype) + extra * torch.tensor(0.5))


FUNCTIONS = {
    "concatenation": lambda net, x: net.b(torch.cat([net.a(x)[:, :8], x[:, 8:].exp()], 1)),
    "several outputs": lambda net, x: {"pair": net.a(x).chunk(2, 1), "x": x, "b": net.b(x)},
    "output also read": lambda net, x: (h := net.a(x), net.b(h), h),
    "in place": in_place,
    "island": island,
    "factories": factories,
    "no half kernel": lambda net, x: net.b(torch.fft.fft(net.a(x)).real),
    "maximum": lambda net, x: net.b(x * net.a(x).max(1, keepdim=True).values),
    "vmap": lambda net, x: net.b(torch.vmap(lambda row: row * row.sigmoid())(net.a(x))),
    "einsum": lambda net, x: torch.einsum("ni,mi->nm", net.a(x), net.b(x)),
    "large constant": lambda net, x: net.b(net.a(x).masked_fill(x > -1, -1e9).softmax(-1)) / 1e6,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_matches(name, device):
    model = Net(FUNCTIONS[name]).to(device)
    result = hw.convert(model, [(torch.randn(4, 16, device=device),)])
    x = torch.randn(64, 16, device=device)
    assert 0 < error(result, model, x) < 3e-3
    assert set(product_types(result.model, x)) == {torch.float16}
    assert {t.dtype for t in tree_leaves(result.model(x))} == {torch.float32}
    assert {p.dtype for p in result.model.parameters()} == {torch.float16}


class Tagger(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.rnn = layer(8, 16, 2, bidirectional=True, **options)
        self.head = nn.Linear(2 * options.get("proj_size", 16), 4)

    def forward(self, x, states=None):
        out, last = self.rnn(x, states)
        return self.head(out), last


@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:RNN module weights")
@pytest.mark.parametrize(
    ("layer", "options", "given"),
    [
        (nn.LSTM, {"batch_first": True}, False),
        (nn.LSTM, {"batch_first": True}, True),
        (nn.LSTM, {"proj_size": 4}, False),
        (nn.GRU, {}, True),
        (nn.RNN, {"batch_first": True}, False),
    ],
)
def test_recurrent_layers_keep_batch_and_length_dynamic(layer, options, given, half, device):
    def inputs(batch, length):
        sizes = (batch, length) if options.get("batch_first") else (length, batch)
        state = torch.randn(4, batch, 16, device=device)
        states = [(state, state) if layer is nn.LSTM else state] if given else []
        return torch.randn(*sizes, 8, device=device), *states

    model = Tagger(layer, **options).to(device)
    result = hw.convert(model, [inputs(1, 5)], policy=half, tolerance=0.05)
    assert result.half_share == 1
    assert {p.dtype for p in result.model.parameters()} == {half}
    for sizes in (1, 1), (3, 40):
        assert 0 < error(result, model, *inputs(*sizes)) < BOUNDS[half]


def test_a_convolutional_net_and_a_transformer(half, device):
    convolutions = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout()
    )
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    for model, seen, unseen in (
        (convolutions, (1, 1, 8, 8), (3, 1, 12, 10)),
        (encoder, (2, 5, 16), (1, 9, 16)),
    ):
        result = hw.convert(model.to(device), [torch.randn(seen, device=device)], policy=half)
        assert model.training
        assert "eval mode" in str(result)
        assert result.half_share == 1
        assert error(result, model.eval(), torch.randn(unseen, device=device)) < BOUNDS[half]


def test_the_model_is_left_untouched():
    def counts(net, x):
        net.seen.add_(x.sum(0))
        return net.a(x.mul_(2)) + net.seen

    model, x = Net(counts), torch.randn(4, 16)
    model.register_buffer("seen", torch.zeros(16))
    before, given, random = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    result = hw.convert(model, [(x,)])
    assert torch.equal(x, given)
    assert torch.equal(random, torch.get_rng_state())
    outputs = [result.model(given.clone()) for _ in range(2)]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(outputs, [model(given.clone()) for _ in range(2)], rtol=0, atol=0.01)


def test_tied_weights_stay_tied(tmp_path):
    model = Net(lambda net, x: net.head(net.table(x)), table=nn.Embedding(4000, 16))
    model.head = nn.Linear(16, 4000, bias=False)
    model.head.weight = model.table.weight
    result = hw.convert(model, [(torch.randint(4000, (2, 3)),)])
    assert result.model.head.weight is result.model.table.weight
    assert result.size_after < 0.51 * result.size_before < 140_000
    result.save(tmp_path / "tied.pt2")
    assert (tmp_path / "tied.pt2").stat().st_size < 160_000


def test_branches_and_loops():
    def branch(net, x):
        return torch.cond(x.sum() > 0, lambda h: net.b(h), lambda h: h.exp(), (net.a(x),))

    def loop(net, x):
        def step(i, h):
            return i + 1, net.b(h).tanh()

        return torch.while_loop(lambda i, h: i < 3, step, (torch.tensor(0), net.a(x)))[1]

    x = torch.randn(4, 16)
    for model in Net(branch), Net(loop):
        result = hw.convert(model, [(x,), (-x,)])
        assert result.half_share == 1
        assert {p.dtype for p in result.model.parameters()} == {torch.float16}
        for y in torch.randn(7, 16).abs(), -torch.rand(2, 16):
            with torch.no_grad():
                torch.testing.assert_close(result.model(y), model(y), atol=5e-3, rtol=5e-3)


@torch.library.custom_op("halfwise_tests::float32_only", mutates_args=())
def float32_only(x: torch.Tensor) -> torch.Tensor:
    assert x.itemsize > 2
    return x * 2


float32_only.register_fake(torch.empty_like)


def test_an_unknown_op_stays_in_float32():
    model = Net(lambda net, x: net.b(float32_only(net.a(x))))
    result = hw.convert(model, [(torch.randn(4, 16),)], policy=hw.Policy("fp16", ops={"*": "half"}))
    assert dict(result.float32_nodes) == {"float32_only": "the op is unknown"}
    assert error(result, model, torch.randn(3, 16)) < 3e-3


def test_large_values(device):
    def norm(net, x):
        h = net.a(x)
        return net.b(h * (h.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())

    model, x = Net(norm).to(device), 3e4 * torch.randn(8, 16, device=device)
    assert not (copy.deepcopy(model).half()(x.half()) - model(x)).abs().max() < 0.1
    result = hw.convert(model, [(x,)])
    assert list(result.rescaled) == ["a:linear"]
    assert product_types(result.model, x) == [torch.float16] * 2
    assert error(result, model, 4 * x.flip(1)) < 3e-3


def test_durations_are_unchanged():
    def speak(net, x):
        return torch.ceil(net.a(x).exp() * 9), (net.a(x) * 50).long(), net.b(x)

    model, x = Net(speak), torch.randn(2000, 16)
    result = hw.convert(model, [(x[:2],)])
    assert all(map(torch.equal, result.model(x)[:2], model(x)[:2]))
    assert result.model.b.weight.dtype == torch.float16


class Attention(nn.Module):
    def forward(self, x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)


def test_an_attention_mask_saturates(half, device):
    x, mask = torch.randn(2, 2, 8, 16, device=device), torch.zeros(8, 8, device=device)
    result = hw.convert(Attention(), [(x, mask)], policy=half)
    assert result.half_share == 1
    mask = torch.full_like(mask, torch.finfo(torch.float32).min).triu(1)
    assert error(result, Attention(), x, mask) < BOUNDS[half]
    assert result.model(x, mask + mask.min() * (mask == 0)).isfinite().all()


def test_promotion_and_its_failure():
    model = Net(lambda net, x: net.b(net.a(x) + 1000 - 1000))
    result = hw.convert(model, [(torch.randn(8, 16),)])
    assert set(result.float32_nodes) == {"add", "sub"}
    assert error(result, model, torch.randn(8, 16)) < 3e-3
    with pytest.raises(hw.PrecisionError, match=r"best error reached is .*a:linear"):
        hw.convert(model, [(torch.randn(8, 16),)], tolerance=1e-8)


@pytest.mark.parametrize(
    "fields",
    [
        {"modules": {"b": "float32"}},
        {"ops": {"linear": "float32"}, "modules": {"a": "half"}},
        {"ops": {"linear": lambda x, weight, bias=None: None if bias is not None else "float32"}},
    ],
)
def test_the_policy_applies(fields):
    model = Net(lambda net, x: net.b(net.a(x)), b=nn.Linear(16, 16, bias=False))
    result = hw.convert(model, [(torch.randn(4, 16),)], policy=hw.Policy("fp16", **fields))
    assert product_types(result.model, torch.randn(2, 16)) == [torch.float16, torch.float32]
    assert torch.equal(result.model.b.weight, model.b.weight)


def test_a_condition_on_an_argument():
    model = Net(lambda net, x: net.b(F.gelu(F.gelu(net.a(x)), approximate="tanh")))
    policy = hw.Policy("fp16", ops={"gelu": When("approximate", "tanh", "float32")})
    assert list(hw.convert(model, [(torch.randn(4, 16),)], policy=policy).float32_nodes) == [
        "gelu_1"
    ]


def test_options_for_weights_and_for_inputs_and_outputs(tmp_path):
    model, x = Net(lambda net, x: net.b(net.a(x))), torch.randn(4, 16)
    result = hw.convert(model, [(x,)], half_weights=False)
    assert {p.dtype for p in result.model.parameters()} == {torch.float32}
    assert set(product_types(result.model, x)) == {torch.float16}
    result = hw.convert(model, [(x,)], half_io=True)
    assert result.casts == 0
    result.save(tmp_path / "io.pt2")
    assert torch.export.load(tmp_path / "io.pt2").module()(x.half()).dtype == torch.float16


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, shift=None, gain=1, flip=False):
        return (self.layer(x.flip(0) if flip else x) + shift) * gain


def test_examples_and_calls_by_name_or_position():
    model, x, shift = Keywords(), torch.randn(4, 16), torch.randn(16)
    examples = [{"gain": 3, "shift": shift.numpy(), "x": x}, (x[:2], shift, 3)]
    converted = hw.convert(model, examples).model.eval()
    for got in converted(x, shift, 3), converted(x, gain=3, shift=shift):
        torch.testing.assert_close(got, model(x, shift, 3), atol=0.02, rtol=0.01)


def test_a_size_that_export_fixes_is_reported():
    model = Net(lambda net, x: net.a(torch.stack([x[:, i] for i in range(x.shape[1])], 1)))
    result = hw.convert(model, [(torch.randn(4, 3, 16),)])
    assert "x: float32 [any, 3, 16]" in str(result)
    with pytest.raises(ValueError, match="refuses example 2"):
        hw.convert(model, [(torch.randn(4, 3, 16),), (torch.randn(4, 5, 16),)])


def test_an_exported_program_needs_no_examples():
    model, x = Net(in_place), torch.randn(4, 16)
    for decompose in False, True:
        program = torch.export.export(model, (x,))
        program = program.run_decompositions() if decompose else program
        before = str(program)
        result = hw.convert(program)
        assert str(program) == before
        assert result.half_share == 1
        assert 0 < error(result, model, x) < 3e-3


def test_converting_twice_changes_nothing(tmp_path):
    model, x = Net(FUNCTIONS["concatenation"]), torch.randn(4, 16)
    once = hw.convert(model, [(x,)])
    once.save(tmp_path / "once.pt2")
    for twice in hw.convert(once.model, [(x,)]), hw.convert(tmp_path / "once.pt2"):
        assert twice.casts == 0
        assert torch.equal(twice.model(x), once.model(x))
        assert "already converted" in str(twice)


def test_a_prepared_model():
    model, x = Net(lambda net, x: net.b(net.a(x))), torch.randn(4, 16)
    plain = hw.convert(model, [(x,)]).model(x)
    prepared = hw.prepare(copy.deepcopy(model), policy="bfloat16")
    before = prepared(x)
    assert torch.equal(hw.convert(prepared, [(x,)]).model(x), plain)
    assert torch.equal(prepared(x), before)
    hw.prepare(prepared, policy=hw.Policy(weights="master"))(x)
    assert torch.equal(hw.convert(prepared, [(x,)]).model(x), plain)


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_model_with_stochastic_weights(is_recurrent):
    if is_recurrent:
        model = Tagger(nn.LSTM, batch_first=True)
    else:
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval()
        model[1].weight = model[0].weight
    model, x = hw.prepare(model, policy=hw.Policy(weights="stochastic")), torch.randn(2, 5, 8)
    weights, before = [(w, w.dtype) for w in model.parameters()], model(x)
    assert any(dtype == torch.bfloat16 for _, dtype in weights)
    plain, result = (
        hw.convert(hw.unprepare(copy.deepcopy(model)), [(x,)]),
        hw.convert(model, [(x,)]),
    )
    torch.testing.assert_close(result.model(x), plain.model(x), rtol=0, atol=0)
    assert result.size_after == plain.size_after
    assert [(id(w), w.dtype) for w in model.parameters()] == [(id(w), t) for w, t in weights]
    torch.testing.assert_close(model(x), before, rtol=0, atol=0)


def test_the_saved_program_runs_without_halfwise(tmp_path):
    model, x = Tagger(nn.LSTM, batch_first=True), torch.randn(3, 11, 8)
    result = hw.convert(model, [(torch.randn(2, 5, 8),)])
    result.save(tmp_path / "model.pt2")
    torch.save((x, result.model(x)[0]), tmp_path / "case.pt")
    code = """if True:
        import sys, torch
        x, wanted = torch.load("case.pt")
        torch.testing.assert_close(torch.export.load("model.pt2").module()(x)[0], wanted)
        assert "halfwise" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"examples": []}, ValueError, "needs at least one example"),
        ({"examples": torch.ones(2, 16)}, TypeError, r"write \[\(x,\)\]"),
        ({"examples": [{"y": torch.ones(2, 16)}]}, ValueError, r"does not fit forward\(x\)"),
        ({"examples": [(torch.ones(2, 5),)]}, ValueError, "fails on example 1: mat1 and mat2"),
        ({"tolerance": 0}, ValueError, "tolerance must be above 0"),
        ({"tolerance": float("nan")}, ValueError, "tolerance must be above 0"),
        ({"headroom": 0.5}, ValueError, "headroom must be 1 or more"),
        ({"model": 3}, TypeError, "not int"),
        ({"model": Net(lambda net, x: x if x.sum() > 0 else -x)}, ValueError, "cannot export"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    defaults = {"model": Net(lambda net, x: net.a(x)), "examples": [(torch.ones(2, 16),)]}
    with pytest.raises(kind, match=message):
        hw.convert(**defaults | arguments)
