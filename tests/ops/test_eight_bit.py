"""`Policy(products=...)`. `tests/kernels/test_eight_bit.py` has the arithmetic's edge cases."""

import copy
import functools
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise._compat import torch_kernels
from halfwise.ops import _eight_bit

INT8 = hw.Policy(products="int8")
REAL_LIMITS = _eight_bit._ON_CPU


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Let small layers take 8 bits, and return the shape of each 8-bit product's result."""

    def multiply(*args, original=_eight_bit.multiply):
        shapes.append((args[0].shape[0], args[3].shape[0]))
        return original(*args)

    shapes = []
    monkeypatch.setattr(_eight_bit, "multiply", multiply)
    for name in "_ON_CPU", "_ON_GPU":
        monkeypatch.setattr(_eight_bit, name, _eight_bit._Least(32, 16, 0))
    return shapes


class Conv1D(nn.Module):
    """Transformers' layer, whose weight is transposed."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.randn(outputs) / 9)

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.shape[-1]), self.weight).view(*x.shape[:-1], -1)


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(67, 90), nn.Tanh(), Conv1D(90, 70), nn.Tanh())
        self.head, self.reentrant = nn.Linear(70, 40), reentrant

    def forward(self, x):
        if self.reentrant is None:
            return self.head(self.body(x))
        run = functools.partial(checkpoint, use_reentrant=self.reentrant)
        return run(self.head, run(self.body, x))


def results(model, x, backward=torch.Tensor.backward):
    x = x.detach().requires_grad_()
    output = model(x)
    backward(output.to(x.dtype).square().mean())
    return [output, x.grad, *(p.grad for p in model.parameters() if p.requires_grad)]


def assert_near(actual, exact, limit=0.03):
    for ours, true in zip(actual, exact, strict=True):
        assert (ours.double() - true).norm() < limit * true.norm()


def exact_results(model, x):
    return results(copy.deepcopy(model).double(), x.double())


@pytest.mark.parametrize(
    "policy",
    [
        INT8,
        INT8.replace(weights="master", outputs="half"),
        INT8.replace(weights="stochastic", strict=True),
        INT8.replace(dtype="float16"),
        INT8.replace(products="float8"),
    ],
    ids=repr,
)
def test_three_products_in_each_layer_but_the_last(device, products, policy):
    model, x = Net(), torch.randn(3, 25, 67)
    exact = exact_results(model, x)
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters(), 0.1), policy=policy)
    actual = results(model, x, optimizer.backward)
    assert products == [(75, 90), (75, 70), (75, 90), (90, 70), (75, 67), (90, 67)]
    assert_near(actual, exact, 0.03 if policy.products == "int8" else 0.1)
    assert policy.weights == "stochastic" or {t.dtype for t in actual} == {torch.float32}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("prepared", [False, True])
def test_checkpoints_give_the_same_bits(products, reentrant, prepared):
    def run(model):
        products.clear()
        if prepared:
            return results(hw.prepare(model, policy=INT8), x)
        with hw.autocast(INT8):
            return results(model, x)

    model, x = Net(), torch.randn(50, 67)
    twin = copy.deepcopy(model)
    twin.reentrant = reentrant
    assert all(map(torch.equal, run(model), run(twin)))
    assert len(products) == 8
    assert (50, 40) not in products


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"modules": {"body.0": "half"}}, 1),
        ({"modules": {"body": "float32"}}, 0),
        ({"modules": {"body.2": "wide"}}, 1),
        ({"ops": {"linear": "half"}}, 1),
    ],
)
def test_a_rule_keeps_a_layer_out(products, fields, count):
    model, x, policy = Net(), torch.randn(50, 67), INT8.replace(**fields)
    with hw.autocast(policy):
        model(x)
    hw.prepare(model, policy=policy)(x)
    assert len(products) == 2 * count


def test_what_stays_as_it_was(products, monkeypatch):
    monkeypatch.setattr(_eight_bit, "_ON_CPU", REAL_LIMITS)
    x, weight = torch.randn(512, 512), torch.randn(512, 512, requires_grad=True)
    with hw.autocast(INT8):
        F.linear(x[:0], weight).sum().backward()
        assert not weight.grad.any()
        F.linear(x[:16], weight), F.linear(x[0], weight), F.linear(x, weight[:16]), x @ weight
        assert F.linear(x.double(), weight.double()).dtype == torch.float64
        torch.addmm(x, x, weight), torch.addmm(x[0], x, weight, beta=2)
        torch.vmap(F.linear, (0, None))(x[None], weight)
        with hw.autocast(enabled=False):
            assert F.linear(x, weight).dtype == torch.float32
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            F.linear(x[:, 1:], weight)
        assert not products
        assert F.linear(input=x, weight=weight, bias=None).relu_().dtype == torch.bfloat16
        x[0].addmm(mat1=x, mat2=weight)
    assert len(products) == 2


def test_layers_share_one_8_bit_copy_of_their_input():
    layers, saved = [nn.Linear(64, 64) for _ in range(3)], []
    x = torch.randn(128, 64, requires_grad=True).tanh()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        for write in None, torch.Tensor.neg_, lambda x: x.data.neg_():
            saved.clear()
            with hw.autocast(INT8):
                layers[0](x), layers[1](x)
                write and write(x)
                layers[2](x)
            large = [t for t in saved if t.ndim == 2 and not isinstance(t, nn.Parameter)]
            assert [t.dtype for t in large] == [torch.int8] * 3
            assert large[0] is large[1]
            assert torch.equal(large[2], -large[0]) if write else large[2] is large[0]


def test_a_frozen_layer_beside_an_adapter(products):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(67, 90).bfloat16().requires_grad_(False)
            self.down, self.up = nn.Linear(67, 4, bias=False), nn.Linear(4, 90, bias=False)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    model, x = nn.Sequential(Adapted(), nn.Linear(90, 40)), torch.randn(50, 67)
    exact = exact_results(model, x)
    assert_near(results(hw.prepare(model, policy=INT8), x), exact)
    assert products == [(50, 90), (50, 67)]


@pytest.mark.parametrize("name", ["int8", "float8"])
@pytest.mark.parametrize("place", ["input", "weight", "gradient"])
def test_a_bad_step_is_skipped(name, place):
    model, x, policy = Net(), torch.randn(50, 67), hw.Policy(products=name)
    model.head.requires_grad_(False)
    model.body[0].bias.requires_grad_(False)
    model.body[2].bias.requires_grad_(False)
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters(), 0.1), policy=policy)
    factor, before = torch.ones(50, 40), model.body[2].weight.clone()
    {"input": x, "weight": model.body[0].weight.data, "gradient": factor}[place][7, 3] = math.inf
    optimizer.backward((model(x) * factor).sum())
    with warnings.catch_warnings(action="ignore"):
        optimizer.step()
    assert not optimizer.last_step.applied
    assert torch.equal(model.body[2].weight, before)


def test_rows_of_zeros_stay_zeros():
    layer, x = nn.Linear(67, 90, bias=False), torch.randn(50, 67)
    x[:30] = 0
    with hw.autocast(INT8):
        output, grad, weight_grad = results(layer, x)
    assert not output[:30].any()
    assert not grad[:30].any()
    assert_near([output, grad, weight_grad], exact_results(layer, x))


@pytest.mark.parametrize("name", ["int8", "float8"])
@pytest.mark.parametrize("size", [1e3, 1e-3, 0])
@pytest.mark.parametrize("create_graph", [False, True])
def test_no_row_drowns_the_others_in_the_weights_gradient(name, size, create_graph):
    layer, x, grad = nn.Linear(67, 90), torch.randn(50, 67), torch.randn(50, 90)
    x[7] *= size
    grad[7] /= size or 1e-6
    with hw.autocast(hw.Policy(products=name)):
        output = layer(x)
    actual = torch.autograd.grad(output, layer.weight, grad.bfloat16(), create_graph=create_graph)
    assert_near(actual, [grad.double().t() @ x.double()], 0.012 if name == "int8" else 0.05)


def test_double_backward(products):
    def second_order(model, x):
        inputs = [x.requires_grad_(), *model.parameters()]
        grads = torch.autograd.grad(model(x).square().sum(), inputs, create_graph=True)
        # The last is the second layer's weight, whose gradient depends on the first layer's.
        penalties = grads[0].square().sum(), grads[3].square().sum()
        return [g for p in penalties for g in torch.autograd.grad(p, inputs, retain_graph=True)]

    model, x = Net(), torch.randn(50, 67)
    exact = second_order(copy.deepcopy(model).double(), x.double())
    assert_near(second_order(hw.prepare(model, policy=INT8), x), exact, 0.04)
    assert products


def test_a_batch_of_gradients():
    layer, x, seeds = nn.Linear(67, 90), torch.randn(50, 67), torch.randn(2, 50, 90).bfloat16()
    with hw.autocast(INT8):
        actual = torch.autograd.grad(layer(x), layer.weight, seeds, is_grads_batched=True)
    assert_near(actual, [seeds.double().mT @ x.double()])


def test_without_the_hardware_there_is_one_warning(monkeypatch):
    monkeypatch.setattr(torch_kernels, "int_mm", None)
    monkeypatch.setattr(torch_kernels, "_onednn_takes_int8", bool)
    _eight_bit._warn_emulated.cache_clear()
    with pytest.warns(hw.PrecisionWarning, match="no int8 arithmetic.*no faster") as caught:
        results(hw.prepare(Net(), policy=INT8), torch.randn(50, 67))
    assert len(caught) == 1


@pytest.mark.parametrize(("limit", "takes"), [("AVX2", False), ("avx512_core", False), ("", True)])
def test_a_limit_on_onednn_counts(monkeypatch, limit, takes):
    monkeypatch.setattr(torch_kernels, "cpu_features", lambda: {"avx512_vnni"})
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    has_onednn = torch.backends.mkldnn.is_available()
    assert torch_kernels._onednn_takes_int8.__wrapped__() == (takes and has_onednn)


@pytest.mark.parametrize("prepared", [False, True])
def test_compiled_code_gives_eagers_bits_for_any_batch(products, prepared):
    torch.compiler.reset()
    model = hw.prepare(Net(), policy=INT8.replace(outputs="half")) if prepared else Net()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in 50, 131, 5:
        x, found = torch.randn(rows, 67), []
        for version in model, compiled:
            model.zero_grad()
            with hw.autocast(INT8):
                output = version(x)
            output.float().square().sum().backward()
            found.append([output, model.body[0].weight.grad, model.body[2].weight.grad])
        assert all(map(torch.equal, *found))


def test_the_field(tmp_path):
    assert hw.Policy().products == "half"
    assert hw.Policy(products="FP8") == hw.Policy(products=torch.float8_e4m3fn) != INT8
    assert repr(INT8) == "Policy('bfloat16', products='int8')"
    for policy in INT8, hw.Policy():
        policy.save(path := tmp_path / "policy.toml")
        assert hw.Policy.load(path) == pickle.loads(pickle.dumps(policy)) == policy
        assert ("products" in path.read_text()) == (policy is INT8)
    with pytest.raises(ValueError, match="Did you mean 'int8'"):
        hw.Policy(products="int4")
    with pytest.raises(ValueError, match="needs a half type"):
        hw.Policy("float32", products="int8")


def test_a_prepared_model_can_be_copied(products):
    model, x = hw.prepare(Net(), policy=INT8.replace(outputs="half")), torch.randn(50, 67)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
    assert len(products) == 4


class Uneven(nn.Module):
    """One branch gives nearly all of the result, so its rounding matters most."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
        self.head = nn.Linear(64, 40)

    def forward(self, x):
        sizes = 0.01, 0.01, 1, 0.01
        return self.head(sum(s * b(x).float() for s, b in zip(sizes, self.branches, strict=True)))


@pytest.mark.parametrize("rows", [4, 128])
def test_tune_keeps_out_the_layer_that_matters_on_any_batch(rows):
    model, examples = Uneven(), [(torch.randn(rows, 64),)]
    tune = functools.partial(hw.tune, model, examples, policy=INT8.replace(dtype="float16"))
    assert tune(tolerance=0.05).modules == {}
    tuned = tune(tolerance=0.002)
    assert (tuned.products, tuned.modules) == ("int8", {"branches.2": "half"})


def test_tune_holds_gradients_to_the_tolerance_too():
    model, examples = Uneven(), [(torch.randn(128, 64),)]
    policy, loss = INT8.replace(dtype="float16"), lambda output: output.float().square().mean()
    with pytest.warns(hw.PrecisionWarning, match="No layer can take int8"):
        tuned = hw.tune(model, examples, policy=policy, tolerance=0.002, loss=loss)
    assert tuned.modules == {"branches.*": "half"}


def test_compare_shows_the_price_and_the_gain(monkeypatch):
    monkeypatch.setattr("halfwise.diagnosis._compare._contest._MOST_STEPS", 1)
    examples, policies = [(torch.randn(50, 67),)], ["bfloat16", INT8]
    found = hw.compare(Net(), examples, policies=policies, loss=lambda y: y.square().mean())
    half, eight = found.rows[-2:]
    assert eight.name == "halfwise bfloat16, int8 products"
    assert half.gradient_error < eight.gradient_error < 0.03
    assert any("int8 products give" in note for note in found.notes)


def test_an_audit_finds_nothing_wrong():
    model = Net()
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters(), 0.1), policy=INT8)
    with hw.audit(model) as report:
        results(model, torch.randn(50, 67), optimizer.backward)
        optimizer.step()
    assert not report.findings
