"""Each CPU fast path, under each of the ways in which PyTorch can run an op."""

import functools

import pytest
import torch
import torch.nn.functional as F
from ops.stand_ins import HALF, assert_near, directions, gradients, leaves, nodes, run
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import halfwise as hw
from halfwise._compat import torch_kernels
from halfwise.ops import _products


def attend(query, key, value):
    return F.scaled_dot_product_attention(query.transpose(1, 2), key, value, None, 0.25, True)


def recur(x, *weights):
    state = x.new_zeros(2, 3, 8)
    return torch.lstm(x, (state, state), weights, False, 2, 0.25, True, False, False)[0]


def bags(table):
    return F.embedding_bag(torch.arange(12, device=table.device).view(4, 3) % 5, table)


def sparse_head(x, weight):
    return F.linear(x, weight)[::20]


def weight_normed(v, g):
    layer = nn.utils.parametrizations._WeightNorm(0)
    return layer.forward(g, v)


# The stock ops' second derivatives are missing, and wrong.
FORMULAS = {
    bags: lambda table: table[torch.arange(12).view(4, 3) % 5].mean(1),
    weight_normed: lambda v, g: v * g / torch.norm_except_dim(v),
}
# The autograd node of each, a call, and the shapes of its inputs.
CASES = {
    "_Masked": (lambda x: F.dropout(x, 0.25), [(64, 130)]),
    "_Gelu": (F.gelu, [(128, 256)]),
    "_Attention": (attend, [(2, 5, 2, 8), (2, 2, 7, 8), (2, 2, 7, 8)]),
    "_Direction": (recur, [(4, 3, 8), *[(32, 8)] * 4]),
    "_MaxPool": (lambda x: F.max_pool2d(x, 3, 2, 1), [(2, 8, 16, 16)]),
    "_Route": (bags, [(20, 16)]),
    "_Linear": (F.linear, [(2, 256, 8), (512, 8), (512,)]),
    "_Product": (sparse_head, [(40, 16), (256, 16)]),
    "_WeightNorm": (weight_normed, [(6, 5, 3), (6, 1, 1)]),
}


@pytest.fixture(params=CASES)
def case(request, fast_paths, monkeypatch):
    """Return a call that takes its fast path, and its inputs."""
    fn, shapes = CASES[request.param]
    if request.param == "_Product":
        monkeypatch.setattr(_products, "LARGE", 1 << 12)
    if request.param == "_Linear" and not torch_kernels.fuses_bias(torch.ones(1, dtype=HALF)):
        pytest.skip("needs bfloat16 arithmetic")
    inputs = [torch.randn(shape) / 2 for shape in shapes]
    assert request.param in nodes(under_policy(fn, leaves(inputs, HALF))[0])
    return fn, inputs


def under_policy(fn, inputs, policy=HALF):
    return run(fn, inputs, hw.autocast(policy))


def in_float64(fn, inputs):
    wide = leaves(inputs, torch.float64)
    return run(FORMULAS.get(fn, fn), wide, sdpa_kernel(SDPBackend.MATH)), wide


def step(fn, inputs, policy=HALF, dtype=HALF):
    inputs = leaves(inputs, dtype)
    outputs = under_policy(fn, inputs, policy)
    return outputs + gradients(outputs, inputs)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_three_orders_of_derivative(case):
    def orders(outputs, inputs):
        found = []
        outputs = [output.sin() for output in outputs]
        for _ in range(3):
            outputs = gradients(outputs, inputs, create_graph=True)
            found += outputs
        return found

    fn, inputs = case
    ours = leaves(inputs, HALF)
    exact = orders(*in_float64(fn, inputs))
    assert_near(orders(under_policy(fn, ours), ours), exact, roundings=8)


def test_batches_of_gradients(case):
    fn, inputs = case
    ours = leaves(inputs, HALF)
    (output,), ((exact,), wide) = under_policy(fn, ours), in_float64(fn, inputs)
    seeds = directions([output, output])
    found = torch.autograd.grad(output, ours, torch.stack(seeds), True, is_grads_batched=True)
    mapped = torch.vmap(lambda s: torch.autograd.grad(output, ours, s, True))(torch.stack(seeds))
    expected = torch.autograd.grad(exact, wide, seeds[1].double())
    assert_near([grad[1] for grad in found], expected, roundings=3)
    assert_near([grad[1] for grad in mapped], expected, roundings=3)


def test_function_transforms(case):
    fn, inputs = case
    exact, wide = in_float64(fn, inputs)
    torch.manual_seed(3)
    output, pull = torch.func.vjp(hw.autocast(HALF)(fn), *leaves(inputs, HALF))
    found = [output, *pull(*directions([output]))]
    assert_near(found, exact + gradients(exact, wide), roundings=3)


def test_any_input_may_be_frozen(case):
    fn, inputs = case
    _, *expected = step(fn, inputs)
    for place in range(len(inputs)):
        ours = [t.requires_grad_(i == place) for i, t in enumerate(leaves(inputs, HALF))]
        outputs = under_policy(fn, ours)
        assert_same(gradients(outputs, ours, retain_graph=True), [expected[place]])
        assert_near(gradients(outputs, ours, create_graph=True), [expected[place]], roundings=3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(case, mode):
    fn, inputs = case
    with mode():
        outputs = under_policy(fn, [t.to(HALF) for t in inputs])
    assert_same(outputs, step(fn, inputs)[:1])


def test_the_result_may_be_changed_in_place(case):
    fn, inputs = case
    in_place = step(lambda *a: fn(*a).add_(1).relu_(), inputs)
    assert_same(in_place, step(lambda *a: fn(*a).add(1).relu(), inputs))


def test_a_gradient_may_be_broadcast(case):
    fn, inputs = case
    ours = leaves(inputs, HALF)
    (output,) = under_policy(fn, ours)
    seed = output.new_ones(()).expand_as(output)
    found = torch.autograd.grad(output, ours, seed, retain_graph=True)
    assert_near(found, torch.autograd.grad(output, ours, seed.contiguous()))


KEPT = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.convolution.default]
SELECTIVE = functools.partial(create_selective_checkpoint_contexts, KEPT)
WRAPPERS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=SELECTIVE),
}


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_checkpoints(case, wrapper):
    fn, inputs = case
    ours = leaves(inputs, HALF)
    outputs = under_policy(functools.partial(wrapper, fn), ours)
    outputs[0].backward(*directions(outputs))
    assert_same(outputs + [leaf.grad for leaf in ours], step(fn, inputs))


SURROUNDINGS = {
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
    "flop counter": lambda: FlopCounterMode(display=False),
    "another default device": lambda: torch.device("meta"),
    "our autocast": lambda: hw.autocast("float16"),
    "stock autocast": lambda: torch.autocast("cpu", torch.float16),
}


@pytest.mark.parametrize("around", SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_forward_and_backward_inside(case, around):
    fn, inputs = case
    with around():
        found = step(fn, inputs)
    assert_same(found, step(fn, inputs))


@pytest.mark.parametrize("node", ["_Attention", "_Direction"])
def test_a_flop_counter_sees_the_products_inside_a_kernel(node, fast_paths):
    fn, shapes = CASES[node]
    inputs = [torch.randn(shape) for shape in shapes]
    with FlopCounterMode(display=False) as stock:
        in_float64(fn, inputs)
    with FlopCounterMode(display=False) as forward:
        under_policy(fn, leaves(inputs, HALF))
    with FlopCounterMode(display=False) as both:
        step(fn, inputs)
    assert forward.get_total_flops() == stock.get_total_flops() > 0
    assert both.get_total_flops() >= 3 * stock.get_total_flops()


def test_tensors_without_values(case):
    fn, inputs = case
    shapes = [t.shape for t in step(fn, inputs)]

    def shapes_from(tensors):
        (output,) = under_policy(fn, tensors)
        grads = torch.autograd.grad(output, tensors, torch.ones_like(output))
        return [t.shape for t in (output, *grads)]

    assert shapes_from(leaves([t.to("meta") for t in inputs], HALF)) == shapes
    real = leaves(inputs, HALF)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert shapes_from(list(map(mode.from_tensor, real))) == shapes
        assert under_policy(fn, real)[0].shape == shapes[0]


POLICIES = {
    "strict": hw.Policy(strict=True),
    "float64 sums": hw.Policy(accumulate="float64"),
    "native": hw.Policy(accumulate="native"),
    "all half": hw.Policy(ops={"*": "half"}),
    "all follow": hw.Policy(ops={"*": "follow"}),
    "all float32": hw.Policy(ops={"*": "float32"}),
}


@pytest.mark.filterwarnings("ignore::halfwise.PrecisionWarning")
@pytest.mark.parametrize("name", POLICIES)
def test_policies(case, name):
    fn, inputs = case
    exact, wide = in_float64(fn, inputs)
    found = step(fn, inputs, POLICIES[name])
    assert found[0].dtype == (torch.float32 if name == "all float32" else HALF)
    assert_near(found, exact + gradients(exact, wide), roundings=3)


def test_float32_keeps_the_stock_bits(case):
    fn, inputs = case
    stock = leaves(inputs, torch.float32)
    outputs = run(fn, stock)
    assert_same(step(fn, inputs, "float32", torch.float32), outputs + gradients(outputs, stock))


def test_an_audit_keeps_the_bits_and_finds_nothing(case):
    fn, inputs = case
    with hw.audit() as report:
        found = step(fn, inputs)
    assert_same(found, step(fn, inputs))
    assert not report.findings


@pytest.mark.parametrize("check", ["check_backward", "check_consistency"])
def test_the_checks_pass(case, check):
    fn, inputs = case
    test = functools.partial(
        getattr(hw.testing, check), hw.autocast(HALF)(fn), tuple(leaves(inputs, HALF))
    )
    if fn is weight_normed and check == "check_consistency":
        # PyTorch's CUDA kernel takes the root in float32, so the check rightly fails its float64.
        test(dtypes=["float64"], devices=["cpu"])
        test(dtypes=["float32", "float16", "bfloat16"])
    else:
        test()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 512, 0.1, "gelu", batch_first=True)
        self.lstm = nn.LSTM(16, 8, 2, batch_first=True, dropout=0.1, bidirectional=True)

    def forward(self, ids):
        is_padding = torch.arange(16) >= torch.tensor([16, 9, 3, 12])[:, None]
        return self.lstm(self.encoder(self.words(ids), src_key_padding_mask=is_padding))[0]


def test_tuning_does_not_take_dropout_for_error(fast_paths):
    model, ids = Tagger(), torch.randint(50, (4, 16))
    ran = nodes(under_policy(model, [ids])[0])
    assert ran >= {"_Attention", "_Direction", "_Gelu", "_Masked"}
    assert hw.tune(model, [(ids,)], policy=HALF, tolerance=0.03) == hw.Policy(HALF)


OVERFLOWS = {
    "dropout": lambda x: F.dropout(x),
    "scaled_dot_product_attention": lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.9),
    "embedding_bag": lambda x: F.embedding_bag(torch.tensor([[0, 1]]), x[0], mode="sum"),
}


@pytest.mark.parametrize("op", OVERFLOWS)
def test_an_audit_blames_the_op_that_the_user_called(op):
    x = torch.full((4, 8, 8), 4e4, dtype=torch.float16, requires_grad=True)
    with hw.audit() as report, hw.autocast("float16"):
        OVERFLOWS[op](x).sum()
    (finding,) = report.findings
    assert (finding.kind, finding.op.split()[0], finding.phase) == ("overflow", op, "forward")
    assert __file__ in finding.source
