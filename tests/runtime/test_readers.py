"""The gradient of a half tensor that many ops read."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise._compat import torch_autograd
from halfwise.runtime import _readers

pytestmark = pytest.mark.tiny
# The first gradient to arrive is 1, and each later one is too small to change a half sum.
STEPS = 32


def small(dtype):
    return torch.finfo(dtype).eps / 4


def identity():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.eye_(layer.weight)
    return layer


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x

    @staticmethod
    def backward(ctx, grad):
        return grad + grad


class Stop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 0

    @staticmethod
    def backward(ctx, grad):
        return None


READS = {
    "linear": lambda h: F.linear(h, torch.eye(2)),
    "view": lambda h: h.view(2),
    "select": lambda h: h[0],
    "slice": lambda h: h[:, :2],
    "index": lambda h: h[torch.tensor([0])],
    "arithmetic": lambda h: h * torch.ones(2),
    "function": lambda h: Twice.apply(h) / 2,
    "checkpoint": lambda h: checkpoint(torch.relu, h, use_reentrant=False),
    "reentrant": lambda h: checkpoint(torch.relu, h, use_reentrant=True),
}


def loss_of(h, read=READS["linear"]):
    terms = [read(h).sum() * small(h.dtype) for _ in range(STEPS)]
    return sum(terms) + h.sum()


def assert_whole(grad, dtype):
    assert grad.unique().tolist() == [1 + STEPS * small(dtype)]


class Model(nn.Module):
    def __init__(self, loss=loss_of):
        super().__init__()
        self.first, self.loss = identity(), loss

    def forward(self, x):
        return self.loss(self.first(x))


def prepared(model, dtype):
    optimizer = torch.optim.SGD(model.parameters())
    scale = 8.0 if dtype == torch.float16 else None
    return hw.prepare(model, optimizer, policy=hw.Policy(dtype, outputs="half"), loss_scale=scale)


def gradient(way, loss, dtype):
    """Return the gradient of the weight that made the tensor which `loss` reads."""
    model, x = Model(loss), torch.ones(1, 2)
    if "optimizer" in way or "prepared" in way:
        model, optimizer = prepared(model, dtype)
    with contextlib.nullcontext() if "prepared" in way else hw.autocast(dtype):
        value = loss(model.first(x)) if "outside" in way else model(x)
        if "inside" in way:
            value.backward()
    if "grad" in way:
        take = optimizer.grad if "optimizer" in way else torch.autograd.grad
        return take(value, model.first.weight)[0]
    if "inside" not in way:
        optimizer.backward(value) if way.startswith("optimizer") else (value * 1).backward()
    return model.first.weight.grad


WAYS = [
    *("optimizer.backward", "optimizer.grad", "prepared, backward", "prepared, grad"),
    *("block, backward", "block, grad", "block, inside", "plain, outside an optimizer's model"),
]


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_take_a_gradient(way, half):
    assert_whole(gradient(way, loss_of, half), half)


def batched_grad(function, x):
    return torch.autograd.grad(
        function(x.requires_grad_()), x, torch.ones(3), is_grads_batched=True
    )[0]


TRANSFORMS = {
    "grad": lambda function, x: torch.func.grad(function)(x),
    "per sample": lambda function, x: torch.vmap(torch.func.grad(function))(x.expand(3, 1, 2)),
    "jacrev": lambda function, x: torch.func.jacrev(function)(x),
    "vjp": lambda function, x: torch.func.vjp(function, x)[1](torch.ones(()))[0],
    "batched": batched_grad,
}


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_under_a_transform(transform, is_prepared, half):
    model = prepared(Model(), half)[0] if is_prepared else hw.autocast(half)(Model().forward)
    assert_whole(TRANSFORMS[transform](model, torch.ones(1, 2)), half)


@pytest.mark.parametrize("way", ["optimizer.backward", "block, backward"])
@pytest.mark.parametrize("read", READS)
def test_every_kind_of_reader(read, way, half):
    assert_whole(gradient(way, lambda h: loss_of(h, READS[read]), half), half)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_readers_inside_a_checkpoint(reentrant, way):
    if not (reentrant and "grad" in way):
        got = gradient(
            way, lambda h: checkpoint(loss_of, h, use_reentrant=reentrant), torch.bfloat16
        )
        assert_whole(got, torch.bfloat16)


@pytest.mark.parametrize("way", WAYS)
def test_a_tensor_that_is_listed_many_times(way):
    got = gradient(way, lambda h: torch.cat([h] * 1024).sum(), torch.bfloat16)
    assert got.unique().tolist() == [1024]


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_step_that_is_called_once_for_each_token(is_prepared):
    h, step = torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True), identity()
    step = hw.prepare(step, policy="bfloat16") if is_prepared else hw.autocast("bfloat16")(step)
    sum(step(h).float().sum() for _ in range(512)).backward()
    assert h.grad.unique().tolist() == [512]


def test_a_block_that_goes_on_after_its_loss():
    x = torch.ones(1, 2, requires_grad=True)
    with hw.autocast("bfloat16"):
        loss = loss_of(x @ torch.eye(2))
        assert all(x.sum() == 2 for _ in range(300))
    loss.backward()
    assert_whole(x.grad, torch.bfloat16)


def test_a_half_block_around_a_float32_optimizer():
    model, optimizer = prepared(identity(), torch.float32)
    with hw.autocast("bfloat16"):
        loss = loss_of(F.linear(torch.ones(1, 2), model.weight))
    optimizer.backward(loss)
    assert_whole(model.weight.grad, torch.bfloat16)


def test_one_of_an_ops_several_results():
    x = torch.ones(2, 2, requires_grad=True)
    with hw.autocast("bfloat16"):
        once, often = (x @ torch.eye(2)).chunk(2)
        loss = loss_of(often) + once.sum()
    loss.backward()
    assert_whole(x.grad[1], torch.bfloat16)
    assert x.grad[0].tolist() == [1, 1]


@pytest.mark.parametrize("stopped", [None, "first", "last"])
@pytest.mark.parametrize("is_plain", [False, True])
def test_hooks_see_the_whole_gradient_once_in_each_pass(is_plain, stopped):
    (model, optimizer), seen = prepared(identity(), torch.bfloat16), []
    with hw.autocast("bfloat16"):
        h = model(torch.ones(1, 2))
        h.register_hook(seen.append)
        h.retain_grad()
        loss = Stop.apply(h).sum() if stopped == "first" else 0
        loss = loss + loss_of(h)
        loss = loss + (Stop.apply(h).sum() if stopped == "last" else 0)
    for _ in range(2):
        h.grad = model.weight.grad = None
        loss.backward(retain_graph=True) if is_plain else optimizer.backward(
            loss, retain_graph=True
        )
        captured = torch.autograd.grad(loss, h, retain_graph=True)
        for grad in *seen, model.weight.grad, *captured:
            assert_whole(grad, torch.bfloat16)
    assert len(seen) == 4
    h.grad = None
    loss.backward()
    assert_whole(h.grad, torch.bfloat16)


def test_a_sum_that_no_reader_can_hand_on_is_added_late():
    x = torch.ones(1, 2, requires_grad=True)
    with hw.autocast("bfloat16"):
        h = x @ torch.eye(2)
        loss = Stop.apply(h).sum() + loss_of(h)
    torch.autograd.backward([loss, h], [None, torch.zeros_like(h)])
    assert_whole(x.grad, torch.bfloat16)


def test_a_gradient_penalty(half):
    def penalty(model, take, x):
        (slope,) = take(model(x), x, create_graph=True)
        return slope.square().sum()

    def loss(h):
        return sum((h * h).sum() for _ in range(512)) / 512

    exact, x = Model(loss).double(), torch.tensor([[0.75, 1.5]], requires_grad=True)
    penalty(exact, torch.autograd.grad, x.double()).backward()
    model, optimizer = prepared(Model(loss), half)
    optimizer.backward(penalty(model, optimizer.grad, x))
    grads = model.first.weight.grad.double(), exact.first.weight.grad
    torch.testing.assert_close(*grads, rtol=torch.finfo(half).eps, atol=0)


def test_a_pass_inside_a_pass_is_kept_apart():
    x, inner = torch.ones(1, 2, requires_grad=True), []
    with hw.autocast("bfloat16"):
        h = x @ torch.eye(2)
        early = h * 3
        middle = h * 0
        loss = loss_of(h) + middle.sum() + early.sum() * 0
    middle.register_hook(
        lambda grad: inner.extend(torch.autograd.grad(early, h, grad, retain_graph=True))
    )
    loss.backward()
    assert inner[0].tolist() == [[3, 3]]
    assert_whole(x.grad, torch.bfloat16)


def test_a_pass_that_raises_leaves_nothing_behind():
    x = torch.ones(1, 2, requires_grad=True)
    with hw.autocast("bfloat16"):
        h = x @ torch.eye(2)
        middle = Twice.apply(h)
        loss = loss_of(h) + middle.sum() * 0
    with middle.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    loss.backward()
    assert_whole(x.grad, torch.bfloat16)
    node = weakref.ref(middle.grad_fn)
    del h, middle, loss
    gc.collect()
    assert node() is None
    assert not _readers._PASSES


@pytest.mark.parametrize(
    "loss",
    [
        lambda h: (h + h.relu() * h).sum(),
        lambda h: sum(wide.sum() for wide in [h.float()] * 32),
        lambda h: sum(row.sum() for row in h.repeat(32, 1).unbind()),
        lambda h: sum(rows[i].sum() for rows in [h.repeat(32, 1)] for i in range(32)),
        lambda h: sum(rows[i : i + 1].sum() for rows in [h.repeat(32, 1)] for i in range(32)),
    ],
    ids=["residual", "float32", "unbind", "select", "slice"],
)
@pytest.mark.parametrize("way", ["optimizer.backward", "block, backward"])
def test_gradients_that_need_no_help_get_none(way, loss, monkeypatch):
    monkeypatch.delattr(_readers, "_Sum")
    gradient(way, loss, torch.bfloat16)


def test_the_roots_are_found_from_another_thread(monkeypatch):
    """A GPU's nodes run on a thread that did not call backward."""
    given = torch_autograd._roots_given
    calls = iter([lambda _: []])
    monkeypatch.setattr(torch_autograd, "_roots_given", lambda frame: next(calls, given)(frame))
    assert_whole(gradient("block, backward", loss_of, torch.bfloat16), torch.bfloat16)
    assert next(calls, None) is None


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def in_place(h):
    return loss_of(h.clone().mul_(1), READS["view"])


def stacked(h):
    scales = torch.tensor([1.0] + [small(h.dtype)] * STEPS)
    return (torch.stack([h] * (STEPS + 1)).sum((1, 2)) * scales).sum()


@pytest.mark.parametrize(
    ("loss", "dtype", "is_dynamic"),
    [
        (lambda h: loss_of(h, torch.relu), torch.float16, False),
        (lambda h: loss_of(h, lambda h: h[:, : h.shape[1]]), torch.bfloat16, True),
        (in_place, torch.bfloat16, False),
        (stacked, torch.bfloat16, False),
    ],
)
def test_inside_a_compiled_graph(loss, dtype, is_dynamic):
    h = torch.ones(1, 2, dtype=dtype, requires_grad=True)
    compiled(hw.autocast(dtype)(loss), dynamic=is_dynamic)(h).backward()
    assert_whole(h.grad, dtype)
