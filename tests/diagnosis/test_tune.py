"""Tuning finds the least float32, and its policy holds however it is applied."""

import copy
import dataclasses
from fnmatch import fnmatchcase

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise._compat import torch_dispatch
from halfwise._core import tensors_in
from halfwise.diagnosis._tune._patterns import shortened

FLOAT16 = hw.Policy("float16")
WEIGHTS = pytest.mark.parametrize("weights", ["float32", "master"])


def relative(got, exact):
    error = (got.double() - exact).norm() / exact.norm()
    return error.nan_to_num(torch.inf, torch.inf).item()


@torch.no_grad()
def errors(model, policy, x):
    """Return the error against float64 through `prepare`, and through `autocast`."""
    exact = tensors_in(copy.deepcopy(model).double()(x.double()))
    prepared = hw.prepare(copy.deepcopy(model), policy=policy)
    outputs = prepared(x), hw.autocast(policy)(model)(x)
    return [max(map(relative, tensors_in(output), exact)) for output in outputs]


def tuned(model, x, policy=FLOAT16, tolerance=1e-2, **options):
    """Tune a model that needs it, and check the result."""
    assert max(errors(model, policy, x)) > tolerance
    result = hw.tune(model, [(x,)], policy=policy, tolerance=tolerance, progress=False, **options)
    assert max(errors(model, result, x)) <= tolerance
    return result


def loud(gain, width=16):
    layer = nn.Linear(width, width, bias=False)
    layer.weight.data *= gain
    return layer


class Block(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.up, self.down, self.norm = loud(gain**0.5), loud(gain**0.5), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(x + self.down(self.up(x).relu()))


def blocks(*gains):
    model = nn.Sequential()
    model.blocks, model.head = nn.Sequential(*map(Block, gains)), nn.Linear(16, 4)
    return model


@WEIGHTS
def test_only_the_layer_that_overflows_is_promoted(weights, device, tmp_path):
    given = hw.Policy("float16", weights=weights, ops={"softmax": "float32"})
    policy = tuned(blocks(1, 1e6, 1), torch.randn(8, 16), given)
    assert policy == given.replace(modules={"blocks.1.down": "wide"})
    policy.save(tmp_path / "policy.toml")
    assert hw.Policy.load(tmp_path / "policy.toml") == policy


def test_a_policy_that_is_good_enough_comes_back():
    for given in FLOAT16, hw.Policy("float32"), hw.Policy("fp16", modules={"head": "float32"}):
        assert hw.tune(blocks(1, 1), [(torch.randn(8, 16),)], policy=given) is given


def test_there_is_headroom_for_larger_inputs():
    model, x = nn.Sequential(loud(1), loud(3e4), nn.LayerNorm(16), loud(1)), torch.randn(8, 16)
    assert max(errors(model, FLOAT16, x)) < 1e-2 < min(errors(model, FLOAT16, 6 * x))
    assert max(errors(model, hw.tune(model, [(x,)]), 6 * x)) < 1e-2
    assert hw.tune(model, [(x,)], headroom=1) == FLOAT16


class Attention(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.q, self.k, self.v = loud(gain), loud(gain), loud(1)
        self.shrink = gain**-2

    def forward(self, x):
        scores = self.q(x) @ self.k(x).T * self.shrink
        mask = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return (scores.masked_fill(mask, -1e9) + 1).softmax(-1) @ self.v(x)


def test_a_mask_needs_no_headroom():
    assert hw.tune(Attention(1), [(torch.randn(8, 16),)]) == FLOAT16


def test_an_op_in_the_root_gets_an_op_rule():
    policy = tuned(Attention(300), torch.randn(8, 16))
    assert policy == FLOAT16.replace(ops={"matmul": "float32"})


def layer_types(model, policy, x):
    types = []
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda _, __, output: types.append(output.dtype))
    hw.prepare(model, policy=policy)(x)
    return types


def test_the_layers_in_a_promoted_module_stay_half():
    model = nn.Sequential(Attention(300), *(Attention(1) for _ in range(4)))
    policy = tuned(model, torch.randn(64, 16), FLOAT16.replace(weights="master"))
    assert (policy.ops, policy.modules["0"]) == ({}, "float32")
    assert set(layer_types(model, policy, torch.randn(64, 16))) == {torch.float16}


class Cancelling(nn.Linear):
    """It adds 300 and takes it away, which is far from overflow but loses eight bits."""

    def __init__(self):
        super().__init__(16, 16)

    def forward(self, x):
        return (super().forward(x) + 300) - 300


@WEIGHTS
def test_rounding_is_found_too(weights):
    model = nn.Sequential(loud(1), loud(1), Cancelling(), loud(1))
    policy = tuned(model, torch.randn(8, 16), FLOAT16.replace(weights=weights))
    assert (policy.ops, policy.modules) == ({"add": "float32"}, {})


def test_error_that_is_spread_evenly_promotes_a_part():
    model, x = blocks(*[1] * 6), torch.randn(64, 16)
    tolerance = 0.6 * max(errors(model, hw.Policy("bfloat16"), x))
    policy = tuned(model, x, hw.Policy("bfloat16"), tolerance)
    assert layer_types(model, policy, x).count(torch.bfloat16) >= 3


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    extras: dict


class Awkward(nn.Module):
    """It branches on data, shares a module, and uses a weight and a `forward` from outside."""

    def __init__(self):
        super().__init__()
        self.first = self.again = Block(1e6)
        self.direct, self.table, self.tied = loud(1e5), loud(1e5), loud(1)
        self.tied.weight = self.first.up.weight
        self.plain = loud(1)

    def forward(self, x):
        x = self.first(self.plain(x))
        if x.abs().sum() > 0:
            x = self.again(x)
        assert x.isfinite().all()
        extras = {"direct": self.direct.forward(x), "tied": self.tied(x), "note": "text"}
        return Output(F.linear(x, self.table.weight), extras)


@WEIGHTS
@pytest.mark.filterwarnings("ignore:.*will stay float32")
def test_a_model_that_cannot_be_exported(weights):
    model, x = Awkward(), torch.randn(8, 16)
    with pytest.raises(AssertionError):
        errors(model, FLOAT16, x)
    policy = hw.tune(model, [{"x": x}], policy=FLOAT16.replace(weights=weights))
    assert max(errors(model, policy, x)) < 1e-2
    with hw.autocast(policy):
        assert model(x).extras["tied"].dtype == torch.float16


def test_the_tensors_in_a_cache_count():
    class Cache:
        def __init__(self):
            self.layers = []

    class Cached(nn.Sequential):
        def forward(self, x, cache):
            cache.layers.append(self[1](x))
            return self[0](x), cache

    cache = Cache()
    policy = hw.tune(Cached(loud(1), Cancelling()), [(torch.randn(8, 16), cache)])
    assert policy != FLOAT16
    assert not cache.layers


def test_a_strict_policy_allows_the_ops_where_types_now_meet():
    model, x = nn.Sequential(loud(1), Block(1e6), loud(1)), torch.randn(8, 16)
    policy = tuned(model, x, FLOAT16.replace(strict=True))
    assert policy.strict
    assert policy.ops == {"add": "follow"}


def gradient_error(model, policy, x, loss):
    exact = copy.deepcopy(model).double()
    loss(exact(x.double())).backward()
    model = copy.deepcopy(model)
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters(), 0), policy=policy)

    def closure():
        optimizer.zero_grad()
        with hw.autocast(policy):
            value = loss(model(x))
        optimizer.backward(value)
        return value

    optimizer.step(closure)
    pairs = zip(model.parameters(), exact.parameters(), strict=True)
    return max(relative(got.grad, wanted.grad) for got, wanted in pairs)


class Faint(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Sequential(loud(1), loud(1)), loud(1)

    def forward(self, x):
        return self.main(x) + 1e-10 * self.side(x).float()


@WEIGHTS
@pytest.mark.parametrize("keyword", ["loss", "loss_fn"])
def test_a_loss_holds_gradients_to_the_tolerance(weights, keyword):
    model, x, given = Faint(), torch.randn(8, 16), FLOAT16.replace(weights=weights)

    def loss(output, target=x):
        return (output - target).square().mean()

    assert hw.tune(model, [(x,)], policy=given) == given
    assert gradient_error(model, given, x, loss) > 1e-2
    policy = hw.tune(model, [(x,)], policy=given, **{keyword: loss})
    assert policy.modules == {"side": "float32"}
    assert gradient_error(model, policy, x, loss) < 1e-2


@pytest.mark.parametrize("factor", [1e-6, 1e3])
def test_what_the_loss_scale_mends_needs_no_float32(factor):
    # The first bias has a true gradient of zero, which float32 gives as noise.
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), loud(1))

    def loss(output, example):
        return factor * F.mse_loss(output, example[0], reduction="sum")

    assert hw.tune(model, [(torch.randn(32, 16),)], loss=loss) == FLOAT16


class Noisy(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, dropout=0.5, bias=False)
        self.first, self.rnn = loud(1), nn.GRU(16, 16, 2, dropout=0.5)
        self.reentrant = reentrant

    def inner(self, x):
        return F.dropout(self.attention(x, x, x, need_weights=False)[0] + x, 0.5)

    def forward(self, x):
        x = checkpoint(self.inner, self.first(x), use_reentrant=self.reentrant)
        return self.rnn(x + torch.randn_like(x))[0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_and_noise_are_not_error(reentrant, device):
    policy = hw.tune(
        Noisy(reentrant), [(torch.randn(8, 16),)], loss=lambda out: out.square().mean()
    )
    assert policy == FLOAT16


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_default_device_can_be_unset_afterwards(reentrant):
    torch.set_default_device("cpu")
    try:
        hw.tune(Noisy(reentrant), [(torch.randn(8, 16),)], loss=lambda out: out.square().mean())
    finally:
        torch.set_default_device(None)
    assert not torch_dispatch.function_modes()


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_the_loss_closes_over_keeps_its_gradient(reentrant):
    model, head = Noisy(reentrant), nn.Linear(16, 1)
    weight, head.bias.grad = model.first.weight, torch.ones(1)
    hw.tune(model, [(torch.randn(8, 16),)], loss=lambda y: (head(y).sum() + weight.sum()) ** 2)
    assert (weight.grad, head.weight.grad, head.bias.grad.item()) == (None, None, 1)


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: nn.init.uniform_(torch.empty_like(x)),
        lambda x: nn.init.kaiming_uniform_(torch.empty_like(x), 0.1),
        lambda x: torch.rand_like(input=x),
    ],
)
def test_noise_is_the_same_however_it_is_drawn(noise):
    model = nn.Sequential(loud(0.1, 64), loud(1, 64))
    model[1].register_forward_pre_hook(lambda _, args: args[0] + noise(args[0]))
    assert hw.tune(model, [(torch.randn(64, 64),)], policy="bfloat16") == hw.Policy("bfloat16")


def test_a_model_may_write_to_what_dropout_returns():
    model = nn.Sequential(loud(1), nn.Tanh(), nn.Dropout(), nn.ReLU(inplace=True), loud(1))
    assert hw.tune(model, [(torch.randn(8, 16),)], loss=lambda y: y.square().mean()) == FLOAT16


def test_a_model_may_take_a_gradient_in_forward():
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = blocks(1e6)

        def forward(self, x):
            return torch.autograd.grad(self.energy(x.requires_grad_()).sum(), x)[0]

    model, x = Forces(), torch.randn(8, 16)
    exact = copy.deepcopy(model).double()(x.double())
    assert relative(hw.autocast(FLOAT16)(model)(x.clone()), exact) > 1e-2
    policy = hw.tune(model, [(x,)])
    assert relative(hw.prepare(model, policy=policy)(x), exact) < 1e-2


def test_each_example_has_its_own_target():
    examples = [(torch.randn(size, 16),) for size in (3, 5)]
    targets = torch.arange(3), torch.arange(5).numpy()
    policy = hw.tune(Faint(), examples, loss=nn.CrossEntropyLoss(), targets=iter(targets))
    assert policy.modules == {"side": "float32"}


def test_a_layer_whose_input_is_too_large_is_not_made_wide():
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 4))
    assert hw.tune(model, [(1e4 * torch.randn(4, 16),)]).modules == {"0": "float32"}


def test_a_thousand_modules_take_few_runs_and_one_pattern():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.spare = nn.ModuleList(nn.Linear(1, 1) for _ in range(17))
            self.good, self.bad = loud(0.1), loud(1e-8)

        def forward(self, x):
            return x + self.good(x) + 1e7 * self.bad(x).float()

    model, x, runs = nn.Sequential(*(Layer() for _ in range(48))), torch.randn(4, 16), []
    model.register_forward_hook(lambda *_: runs.append(1))
    assert len(list(model.modules())) > 1000
    assert tuned(model, x, tolerance=2e-3).modules == {"*.bad": "float32"}
    assert len(runs) < 60


def test_a_rule_that_stands_in_the_way_is_blamed():
    given = FLOAT16.replace(modules={"blocks.*.down": "half"})
    with pytest.raises(hw.PrecisionError, match=r"best error .* inf.* alone: blocks\.1\.down, inf"):
        hw.tune(blocks(1, 1e6), [(torch.randn(8, 16),)], policy=given)


def test_a_tolerance_finer_than_the_type_is_refused():
    with pytest.raises(hw.PrecisionError, match=r"best error reached is \d.* to blame.*: [01], "):
        hw.tune(nn.Sequential(loud(1), loud(1)), [(torch.randn(8, 16),)], tolerance=1e-6)


def test_a_policy_with_no_half_product_warns():
    with pytest.warns(hw.PrecisionWarning, match="no product in float16"):
        tuned(loud(1e5), torch.randn(8, 16))


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ([f"h.{i}.fc" for i in range(12)], ["*.fc"]),
        ([f"h.{i}.fc" for i in (1, 2, 3, 4, 11)], ["h.[1-4].fc", "h.11.fc"]),
        (["h.6.out", "h.8.out", "odd[0]"], ["h.[68].out", "odd[[]0]"]),
    ],
)
def test_patterns_are_short_and_match_nothing_else(named, expected):
    paths = ["", "h", *(f"h.{i}{end}" for i in range(12) for end in ("", ".fc", ".out")), "odd[0]"]
    assert shortened(named, paths) == expected
    assert [p for p in paths if any(fnmatchcase(p, glob) for glob in expected)] == named
