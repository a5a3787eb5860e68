"""The half copies of weights: shared within a pass, and never stale."""

import contextlib
import ctypes
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.dlpack import from_dlpack

import halfwise as hw
from halfwise._compat import torch_dispatch, torch_storage
from halfwise.runtime._mode import current_mode

modes = pytest.mark.parametrize("weights", ["float32", "master"])


def fused_step(weight):
    weight.grad = weight.detach() - 3
    optim.SGD([weight], 1.0, fused=True).step()


def in_a_thread(weight):
    thread = threading.Thread(target=lambda: weight.detach().fill_(3))
    thread.start()
    thread.join()


def in_backward(weight):
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: weight.data.fill_(3).new_ones(()))
    with torch.enable_grad():
        x.backward()


def by_address(address):
    (ctypes.c_float * 4).from_address(address)[:] = [3.0] * 4


def offloaded(weight):
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(16)
    weight.data.fill_(3)


# Each takes a weight, and sets it to 3.
WRITES = {
    "in place": lambda w: w.fill_(3),
    "view": lambda w: w.view(-1).fill_(3),
    "data": lambda w: w.data.fill_(3),
    "new data": lambda w: setattr(w, "data", torch.full((2, 2), 3.0)),
    "set": lambda w: w.set_(torch.full((2, 2), 3.0)),
    "swap": lambda w: torch.utils.swap_tensors(w, nn.Parameter(torch.full((2, 2), 3.0))),
    "numpy": lambda w: w.detach().numpy().fill(3),
    "dlpack": lambda w: from_dlpack(w.detach()).fill_(3),
    "address": lambda w: by_address(w.data_ptr()),
    "storage": lambda w: w.untyped_storage().copy_(torch.full((4,), 3.0).untyped_storage()),
    "offloaded": offloaded,
    "out": lambda w: torch.full((2, 2), 3.0, out=w.detach()),
    "foreach": lambda w: torch._foreach_copy_([w], [torch.full((2, 2), 3.0)]),
    "fused": fused_step,
    "thread": in_a_thread,
    "backward": in_backward,
}
# Each takes a weight early on, and returns a function that sets it to 3.
ALIASES = {
    "data": lambda w: w.data.fill_,
    "numpy": lambda w: w.detach().numpy().fill,
    "dlpack": lambda w: from_dlpack(w.detach()).fill_,
}


def trained(weights, half):
    model, policy = nn.Linear(2, 2, bias=False), hw.Policy(half, weights=weights)
    model, optimizer = hw.prepare(model, optim.SGD(model.parameters()), policy=policy, loss_scale=1)
    return model, optimizer, policy


def step(model, optimizer):
    optimizer.backward(model(torch.ones(2)).sum())
    optimizer.step()
    optimizer.zero_grad()


@modes
@pytest.mark.parametrize("where", ["passes", "block", "pass", "unprepared"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_no_way_of_writing_leaves_a_stale_copy(write, where, weights, half):
    model, optimizer, policy = trained(weights, half)
    step(model, optimizer)

    def twice():
        model(torch.ones(2))
        with torch.no_grad():
            write(model.weight)
        return model(torch.ones(2))

    if where == "pass":
        outer = nn.Sequential(model)
        outer.forward = twice
        twice = hw.prepare(outer, policy=policy)
    elif where != "passes":
        twice = hw.autocast(policy)(twice)
    if where == "unprepared":
        hw.unprepare(model)
    assert twice().tolist() == [6, 6]


@modes
@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
def test_nor_does_an_alias_that_was_made_earlier(alias, in_block, weights, half):
    model, optimizer, policy = trained(weights, half)
    step(model, optimizer)
    write = alias(model.weight)
    step(model, optimizer)
    with hw.autocast(policy if in_block else "float32"):
        model(torch.ones(2))
        write(3)
        del write
        assert model(torch.ones(2)).tolist() == [6, 6]


def on_a_thread(action):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(action).result()


LOADS = {
    "loaded": lambda w: on_a_thread(lambda: w.data.fill_(3)),
    "replaced": lambda w: on_a_thread(lambda: WRITES["new data"](w)),
}


class Generator(nn.Linear):
    def generate(self, between):
        self(torch.ones(2))
        between()
        return self(torch.ones(2))


@modes
@pytest.mark.parametrize("where", ["block", "generate", "mapped", "worker"])
@pytest.mark.parametrize("write", (WRITES | LOADS).values(), ids=WRITES | LOADS)
def test_inference_sees_a_write_between_its_passes(write, where, weights):
    model, policy = Generator(2, 2, bias=False), hw.Policy(weights=weights)
    if where == "mapped":  # Such memory has no write barrier.
        if write is offloaded:
            pytest.skip("It cannot be resized.")
        model.weight.data = torch.frombuffer(bytearray(16), dtype=torch.float32).view(2, 2)
    hw.prepare(model, policy=policy)

    @torch.no_grad()
    def serve():
        with hw.autocast(policy) if where == "block" else contextlib.nullcontext():
            assert model.generate(lambda: write(model.weight)).tolist() == [6, 6]

    on_a_thread(serve) if where == "worker" else serve()


@modes
@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
def test_and_one_through_an_earlier_alias(alias, weights):
    model = hw.prepare(Generator(2, 2, bias=False), policy=hw.Policy(weights=weights))
    write = alias(model.weight)
    with torch.no_grad():
        assert model.generate(lambda: write(3)).tolist() == [6, 6]


@modes
def test_the_barrier_shows_a_write_to_one_value_after_a_training_pass_too(weights):
    model = hw.prepare(nn.Linear(64, 64), policy=hw.Policy(weights=weights))
    x = torch.eye(64)
    with hw.autocast():
        for value in 1000, 2000:
            with torch.no_grad():
                model(x)
            on_a_thread(lambda value=value: model.weight.data[1, 2].fill_(value))
            if value == 2000:
                model(x)
            with torch.no_grad():
                assert abs(model(x)[2, 1] - value) < 1


def test_a_block_leaves_no_copy_and_no_barrier():
    model = hw.prepare(nn.Linear(64, 64))
    with torch.no_grad(), hw.autocast():
        model(torch.ones(64))
        with torch_dispatch.without_modes():
            copy = weakref.ref(current_mode().narrow(model.weight, torch.bfloat16, False))
        assert copy() is not None
    assert copy() is None
    assert not torch_storage.is_sealed(model.weight)


@modes
def test_a_graph_keeps_the_values_that_it_read(weights, half, device):
    model, optimizer, _ = trained(weights, half)
    nn.init.ones_(model.weight)
    x = torch.ones(2, requires_grad=True)
    earlier = model(x).sum()
    step(model, optimizer)
    model.weight.data.fill_(3)
    assert model(x).tolist() == [6, 6]
    assert torch.autograd.grad(earlier, x)[0].tolist() == [2, 2]


@modes
def test_a_copy_made_for_inference_can_be_trained_through(weights):
    model, optimizer, policy = trained(weights, torch.bfloat16)
    with hw.autocast(policy):
        with torch.inference_mode():
            model(torch.ones(2))
        optimizer.backward(model(torch.ones(2, requires_grad=True)).sum())
    assert model.weight.grad.tolist() == [[1, 1], [1, 1]]


def test_a_result_that_is_a_view_of_the_copy_can_be_changed():
    weight = nn.Parameter(torch.ones(2, 2))
    with torch.no_grad(), hw.autocast(hw.Policy(ops={"dropout": "half"})):
        F.dropout(weight, training=False).zero_()
        assert (weight @ weight).sum() == 8


class Cell(nn.Module):
    def __init__(self, is_transposed):
        super().__init__()
        self.weight, self.is_transposed = nn.Parameter(torch.eye(64)), is_transposed

    def forward(self, h, steps=1):
        for _ in range(steps):
            h = h @ self.weight.t() if self.is_transposed else F.linear(h, self.weight)
        return h


class Casts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.__name__.startswith(("_to_copy", "copy_", "_foreach_copy_")):
            results = args[0] if result is None else [result]
            self.count += sum(t.shape == (64, 64) and t.dtype == torch.bfloat16 for t in results)
        return result


@modes
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("where", ["pass", "block", "unprepared"])
def test_many_uses_share_one_copy_and_sum_in_float32(where, is_transposed, weights, device):
    cell, policy, saved = Cell(is_transposed), hw.Policy(weights=weights), set()
    if where != "unprepared":
        hw.prepare(cell, policy=policy)

    def note(tensor):
        if tensor.shape == (64, 64):
            saved.add(tensor.untyped_storage())
        return tensor

    h = torch.ones(1, 64, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t), Casts() as casts:
        if where == "pass":
            h = cell(h, 1000)
        else:
            with hw.autocast(policy):
                for _ in range(1000):
                    h = cell(h)
    h.sum().backward()
    assert (casts.count, len(saved)) == (1, 1)
    assert (cell.weight.grad == 1000).all()


def test_the_update_writes_the_kept_copy_so_that_no_pass_casts():
    model = Cell(False)
    model, optimizer = hw.prepare(
        model, optim.AdamW(model.parameters()), policy=hw.Policy(weights="master")
    )
    counts = []
    for _ in range(3):
        with Casts() as casts:
            output = model(torch.eye(64)[:63])
        assert torch.equal(output, model.weight.t()[:63].bfloat16().float())
        optimizer.backward(output.sum())
        optimizer.step()
        counts.append(casts.count)
    assert counts == [1, 0, 0]


def test_off_the_cpu_a_pass_refreshes_every_kept_copy_at_once():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with torch.device("meta"):
        model, x = (
            nn.Sequential(*[nn.Linear(2, 2, bias=False) for _ in range(5)]),
            torch.ones(2).bfloat16(),
        )
    hw.prepare(model, policy=hw.Policy(weights="master", outputs="half"))(x)
    names = []
    with hw.autocast(), Ops():
        model(x)
    assert [name for name in names if "copy" in name] == ["_foreach_copy_.default"]


def test_by_default_a_copy_is_freed_with_its_graph():
    model, copies = hw.prepare(Cell(False)), []

    def note(tensor):
        copies.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    gc.disable()
    try:
        with hw.autocast(), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            model(torch.ones(1, 64, requires_grad=True)).sum().backward()
            assert [copy() for copy in copies] == [None, None]
    finally:
        gc.enable()


@modes
@pytest.mark.parametrize("losses", ["both", "lookup", "head", "twice", "second order"])
def test_a_large_tied_table_gets_the_sum_of_its_gradients(losses, weights):
    class Tied(nn.Embedding):
        def forward(self, index):
            rows = super().forward(index)
            if losses == "twice":
                rows = rows + F.linear(
                    F.linear(super().forward(index), self.weight), self.weight.t()
                )
            return rows, F.linear(rows.detach() if losses == "head" else rows, self.weight)

    def gradient(model):
        rows, logits = model(torch.tensor([5, 1, 5, 0]))
        loss = (
            rows.square().sum()
            if losses == "lookup"
            else logits.square().mean() + rows.sum() * (losses != "head")
        )
        is_twice = losses == "second order"
        for _ in range(2):
            (grad,) = torch.autograd.grad(
                loss, model.weight, retain_graph=True, create_graph=is_twice
            )
        return torch.autograd.grad(grad.square().sum(), model.weight)[0] if is_twice else grad

    model = Tied(1 << 16, 64, padding_idx=1)
    exact = gradient(Tied.from_pretrained(model.weight.double(), freeze=False, padding_idx=1))
    ours = gradient(hw.prepare(model, policy=hw.Policy(weights=weights)))
    assert roundings(ours[:8], exact[:8], torch.bfloat16) < 4
    assert roundings(ours, exact, torch.bfloat16) < 4


def test_a_kept_copy_serves_inference_mode_after_a_step():
    model, x = nn.Linear(64, 64), torch.randn(4, 64)
    optimizer, policy = torch.optim.AdamW(model.parameters()), hw.Policy(weights="master")
    model, optimizer = hw.prepare(model, optimizer, policy=policy)
    optimizer.backward(model(x).sum())
    optimizer.step()
    wanted = model(x)
    with torch.inference_mode():
        assert torch.equal(model(x), wanted)
