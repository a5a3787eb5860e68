"""An output layer and its loss in one op, against float64 on the same half operands."""

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise.functional import linear_cross_entropy, linear_log_probs
from halfwise.kernels import linear_loss

ROWS, DEPTH, CLASSES = 150, 24, 301
OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum"},
    "none": {"reduction": "none"},
    "smoothed": {"label_smoothing": 0.1, "weight": True},
    "weighted": {"weight": True, "ignore_index": 3},
    "capped": {"softcap": 5.0},
}


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(linear_loss, "chunk_rows", lambda classes, is_cpu: 32)


def operands(half, device="cpu", dtype=None, offset=0.0):
    values = (
        torch.randn(ROWS, DEPTH),
        torch.randn(CLASSES, DEPTH) / 2,
        torch.randn(CLASSES) + offset,
    )
    leaves = [t.to(half).to(device, dtype or half).requires_grad_() for t in values]
    return leaves, torch.randint(CLASSES, (ROWS,), device=device)


def exact_logits(leaves, softcap=None):
    wide = [t.detach().double().requires_grad_() for t in leaves]
    logits = F.linear(*wide)
    return wide, logits if softcap is None else softcap * torch.tanh(logits / softcap)


def check_gradients(result, leaves, exact, wide, half, size=1.0):
    seed = (torch.rand_like(exact) + 0.5).float() * size
    wanted = torch.autograd.grad(exact, wide, seed.double())
    for got, want in zip(torch.autograd.grad(result, leaves, seed), wanted, strict=True):
        assert roundings(got / size, want / size, half) < 2


@pytest.mark.parametrize("name", OPTIONS)
def test_loss_and_gradients(name, half, device):
    options = dict(OPTIONS[name])
    leaves, target = operands(half, device, offset=0 if "softcap" in options else -70)
    target[::3] = options.get("ignore_index", -100)
    if "weight" in options:
        options["weight"] = torch.rand(CLASSES, device=device) * 3
    loss = linear_cross_entropy(*leaves[:2], target, linear_bias=leaves[2], **options)
    wide, logits = exact_logits(leaves, options.pop("softcap", None))
    weight = options.pop("weight", None)
    exact = F.cross_entropy(logits, target, None if weight is None else weight.double(), **options)
    assert loss.dtype == torch.float32
    torch.testing.assert_close(loss.double(), exact, rtol=2e-5, atol=2e-5)
    check_gradients(loss, leaves, exact, wide, half)


@pytest.mark.parametrize("softcap", [None, 4.0])
def test_log_probabilities_and_entropy(softcap, half, device):
    leaves, index = operands(half, device)
    options = {"temperature": 0.7, "softcap": softcap, "linear_bias": leaves[2]}
    rows, index = leaves[0].view(3, -1, DEPTH), index.view(3, -1)
    results = torch.stack(linear_log_probs(rows, leaves[1], index, entropy=True, **options))
    assert torch.equal(results[0], linear_log_probs(rows, leaves[1], index, **options))
    wide, logits = exact_logits(leaves, softcap)
    logs = (logits / 0.7).log_softmax(-1).view(3, -1, CLASSES)
    exact = torch.stack([logs.gather(2, index[..., None])[..., 0], -(logs.exp() * logs).sum(2)])
    assert (results - exact).abs().max() < 1e-4
    check_gradients(results, leaves, exact, wide, half)


@pytest.mark.parametrize("size", [1e-9, 1e9])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_gradients_fit_at_any_loss_scale(size, reduction):
    leaves, target = operands(torch.float16, dtype=torch.float32)
    with hw.autocast("float16"):
        loss = linear_cross_entropy(*leaves[:2], target, linear_bias=leaves[2], reduction=reduction)
    wide, logits = exact_logits(leaves)
    exact = F.cross_entropy(logits, target, reduction=reduction)
    check_gradients(loss, leaves[1:], exact, wide[1:], torch.float16, size)


def test_the_weights_gradient_is_summed_in_float32(half):
    x, weight = torch.ones(6000, 1, dtype=half), torch.zeros(2, 1, dtype=half, requires_grad=True)
    linear_cross_entropy(x, weight, torch.zeros(6000).long(), reduction="sum").backward()
    assert weight.grad.flatten().tolist() == torch.tensor([-3000, 3000]).to(half).tolist()


class Sizes(TorchDispatchMode):
    """Notes the largest tensor that an op gives."""

    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("function", ["ours", "stock", "log_probs"])
def test_no_tensor_is_as_large_as_the_logits(function):
    call = {"ours": linear_cross_entropy, "log_probs": linear_log_probs}.get(function)
    if not (call := call or getattr(F, "linear_cross_entropy", None)):
        pytest.skip("this PyTorch has no linear_cross_entropy")
    (x, weight, _), target = operands(torch.bfloat16, dtype=torch.float32)
    with Sizes() as seen:
        with hw.autocast("bfloat16"):
            loss = call(x, weight, target)
        loss.sum().backward()
    assert seen.largest < ROWS * CLASSES / 4


def test_ignored_rows_are_not_multiplied_and_a_sum_takes_three_products(monkeypatch):
    work, product = [], linear_loss.wide_product

    def counted(left, right, *args, **kwargs):
        work.append(left.numel() * right.shape[1] // (DEPTH * CLASSES))
        return product(left, right, *args, **kwargs)

    monkeypatch.setattr(linear_loss, "wide_product", counted)
    (x, weight, _), target = operands(torch.bfloat16)
    target[40:] = -100
    linear_cross_entropy(x, weight, target).backward()
    assert sum(work) == 3 * 40


def test_nothing_to_count_is_as_in_stock_pytorch(half):
    (x, weight, _), target = operands(half)
    loss = linear_cross_entropy(x, weight, target.fill_(-100))
    loss.backward()
    assert loss.isnan()
    assert not x.grad.any()
    assert not weight.grad.any()
    assert linear_cross_entropy(x[:0], weight, target[:0], reduction="sum") == 0
    assert linear_log_probs(x[:0], weight, target[:0]).shape == (0,)


def test_an_overflow_reaches_the_gradient(half):
    (x, weight, _), target = operands(half)
    x.detach()[5, 0] = torch.inf
    linear_cross_entropy(x, weight, target).backward()
    assert not weight.grad.isfinite().all()


def test_backward_twice_in_a_checkpoint_and_under_a_transform(half):
    (x, weight, _), target = operands(half)

    def loss(weight):
        return linear_cross_entropy(x, weight, target) * 3

    kept = loss(weight)
    wide, logits = exact_logits([x, weight])
    (exact,) = torch.autograd.grad(F.cross_entropy(logits, target) * 3, wide[1])
    for result in kept, kept, checkpoint(loss, weight, use_reentrant=False):
        assert roundings(torch.autograd.grad(result, weight, retain_graph=True)[0], exact) < 2
    assert roundings(torch.func.grad(loss)(weight), exact) < 2


def test_second_derivatives(half):
    def curvature(loss, x, weight):
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad((grad * x.detach()).sum(), weight)[0]

    (x, weight, _), target = operands(half)
    wide, logits = exact_logits([x, weight], 5.0)
    exact = curvature(F.cross_entropy(logits, target, reduction="sum"), *wide)
    loss = linear_cross_entropy(x, weight, target, reduction="sum", softcap=5.0)
    assert roundings(curvature(loss, x, weight), exact) < 2


def test_float32_has_stock_bits_until_it_needs_chunks():
    (x, weight, _), target = operands(torch.float32)
    stock = F.cross_entropy(F.linear(x, weight), target)
    assert torch.equal(linear_cross_entropy(x, weight, target), stock)
    x, weight, target = (
        torch.randn(300, 2).double(),
        torch.randn(66000, 2).double(),
        target.repeat(2),
    )
    stock = F.cross_entropy(F.linear(x, weight), target)
    torch.testing.assert_close(linear_cross_entropy(x, weight, target), stock, rtol=1e-12, atol=0)


def test_rarer_forms(half):
    (x, weight, _), target = operands(half)
    logits = exact_logits([x, weight])[1]
    chances = torch.randn(ROWS, CLASSES).softmax(1)
    for rows, labels, exact in [
        (x, chances, F.cross_entropy(logits, chances.double())),
        (x[0], target[0], F.cross_entropy(logits[0], target[0])),
        (x.view(3, -1, DEPTH), target.view(3, -1), F.cross_entropy(logits, target)),
    ]:
        assert linear_cross_entropy(rows, weight, labels).item() == pytest.approx(
            exact.item(), 2e-5
        )


def test_a_rule_for_linear_still_reaches_inside():
    x, weight, target = torch.randn(9, 8), torch.randn(5, 8), torch.randint(5, (9,))
    with hw.autocast(hw.Policy(ops={"linear": "float32"})):
        loss = linear_cross_entropy(x, weight, target)
    assert torch.equal(loss, F.cross_entropy(F.linear(x, weight), target))


def test_bad_input_is_named():
    (x, weight, bias), target = operands(torch.bfloat16)
    for call, error, text in [
        (lambda: linear_cross_entropy(x, weight.t(), target), ValueError, "linear_weight must"),
        (lambda: linear_cross_entropy(x, weight, target, linear_bias=bias[1:]), ValueError, "bias"),
        (lambda: linear_cross_entropy(x, weight, target, softcap=0), ValueError, "softcap"),
        (lambda: linear_cross_entropy(x, weight, target + CLASSES), IndexError, "out of range"),
        (lambda: linear_cross_entropy(x, weight, target[1:]), ValueError, "batch_size"),
        (lambda: linear_cross_entropy(x, weight, target, reduction="all"), ValueError, "all"),
        (lambda: linear_log_probs(x, weight, target * 0 - 100), IndexError, "-100"),
        (lambda: linear_log_probs(x, weight, target[1:]), ValueError, "index of shape"),
        (lambda: linear_log_probs(x, weight, target, temperature=0), ValueError, "temperature"),
    ]:
        with pytest.raises(error, match=text):
            call()
