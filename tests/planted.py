"""Runs with one known fault each. A run takes the policy of a fix, or `FIXED` for a fix in code."""

import contextlib
import inspect
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import halfwise as hw

FIXED = object()
F16, BF16 = torch.float16, torch.bfloat16


class Fault(NamedTuple):
    run: object
    kind: str
    op: str
    phase: str
    module: str
    line: int | None  # of the statement that is marked `# <-`
    is_in_code: bool  # the fix is a change to the code, and not a policy


FAULTS = {}


def planted(kind, op, phase="forward", module="", is_in_code=False):
    def register(run):
        lines, first = inspect.getsourcelines(run)
        marked = [first + i for i, line in enumerate(lines) if "# <-" in line]
        FAULTS[run.__name__] = Fault(run, kind, op, phase, module, *marked or [None], is_in_code)
        return run

    return register


def under(fix, dtype=None):
    if isinstance(fix, hw.Policy):
        return hw.autocast(fix)
    return torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext()


def mlp():
    return nn.Sequential(
        nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
    )


def train(model, optimizer, loss_of, fix, dtype=None, steps=2, **settings):
    if fix:
        model, optimizer = hw.prepare(model, optimizer, policy=fix, **settings)
    for _ in range(steps):
        optimizer.zero_grad()
        with under(fix, dtype):
            loss = loss_of(model)
        optimizer.backward(loss) if fix else loss.backward()
        optimizer.step()


class Wrapped(nn.Module):
    def __init__(self, function, **state):
        super().__init__()
        self.function = function
        for name, value in state.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return self.function(self, x)


@planted("overflow", "linear", module="2")
def large_weights(fix=None, _=None):
    model = mlp()
    model[2].weight.data *= 3000
    with under(fix, F16):
        model(200 * torch.randn(8, 16))  # <-


@planted("overflow", "mul")
def mean_square(fix=None, _=None):
    h = torch.full((8, 16), 400.0, dtype=F16)
    with under(fix):
        (h * h).mean()  # <-


@planted("overflow", "pow", module="1")
def norm_that_gives_zeros(fix=None, _=None):
    def norm(_, h):
        return h * (h.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()  # <-

    model = nn.Sequential(nn.Linear(16, 16), Wrapped(norm), nn.Linear(16, 4)).half()
    model = hw.prepare(model, policy=fix) if fix else model
    assert model(1000 * torch.randn(8, 16, dtype=F16)).isfinite().all()


@planted("overflow", "linear", module="0")
def overflow_that_is_clamped(fix=None, _=None):
    def clamp(_, h):
        return h.clamp(-64504, 64504) if h.dtype == F16 else h

    model = nn.Sequential(nn.Linear(16, 16), Wrapped(clamp), nn.LayerNorm(16)).half()
    model[0].weight.data *= 100
    model = hw.prepare(model, policy=fix) if fix else model
    assert model(2000 * torch.randn(8, 16, dtype=F16)).isfinite().all()  # <-


@planted("overflow", "exp")
def hand_written_softmax(fix=None, _=None):
    scores = 8 * torch.randn(8, 16, dtype=F16)
    with under(fix):
        weights = scores.exp()  # <-
        weights / weights.sum(-1, keepdim=True)


@planted("overflow", "to", is_in_code=True)
def a_row_that_is_masked_whole(fix=None, _=None):
    scores, mask = torch.randn(4, 4, dtype=F16), torch.full((4, 4), -1e9).triu()
    if fix:
        mask = mask.clamp(min=torch.finfo(scores.dtype).min / 2)
    mask = mask.half()  # <-
    (scores + mask).softmax(-1)


@planted("overflow", "linear", "backward", "4")
def a_fixed_loss_scale_that_is_too_high(fix=None, _=None):
    model, x = mlp(), 30 * torch.randn(64, 16)

    def loss_of(model):
        return model(x).float().sum() * (1 if fix else 2000)  # <-

    train(model, torch.optim.SGD(model.parameters(), 1e-9), loss_of, fix, F16)


@planted("overflow", "batch_norm", "double backward", "0")
def a_gradient_penalty_through_batch_norm(fix=None, _=None):
    model = nn.Sequential(nn.BatchNorm2d(4)).half()
    model = hw.prepare(model, policy=fix) if fix else model
    x = (0.01 * torch.randn(8, 4, 8, 8)).half().requires_grad_()
    out = model(x)  # <-
    (grad,) = torch.autograd.grad(out, x, 1e-3 * torch.randn_like(out), create_graph=True)
    grad.float().square().mean().backward()


@planted("overflow", "sum")
def a_log_likelihood_that_is_too_negative(fix=None, _=None):
    scores = torch.randn(3000, 16, dtype=F16).log_softmax(-1)
    with under(fix):
        scores.sum()  # <-


@planted("overflow", "mul")
def a_negative_product_in_place(fix=None, _=None):
    x = 100 + torch.rand(8, 16, dtype=F16)
    with under(fix):
        x * -1000 if fix else x.mul_(-1000)  # <-


@planted("overflow", "batch_norm", module="0")
def a_running_variance_in_half(fix=None, _=None):
    model = nn.Sequential(nn.BatchNorm1d(16))
    model = hw.prepare(model, policy=fix) if fix else model.half()
    assert model(3000 * torch.randn(8, 16, dtype=F16)).isfinite().all()  # <-


@planted("overflow", "load_state_dict", module="2")
def a_checkpoint_that_does_not_fit(fix=None, _=None):
    state, model = mlp().state_dict(), mlp()
    state["2.weight"][0] = 1e5
    model = hw.prepare(model, policy=fix) if fix else model.half()
    model.load_state_dict(state)  # <-
    model(1e-2 * torch.randn(8, 16, dtype=F16))


@planted("rounding", "sigmoid")
def a_probability_that_rounds_to_one(fix=None, _=None):
    logits = torch.linspace(-10, 10, 16, dtype=F16, requires_grad=True)
    with under(fix):
        chances = logits.sigmoid()  # <-
        loss = (1 - chances).log().mean()
    loss.backward()


@planted("rounding", "to", module="0", is_in_code=True)
def timesteps_that_are_cast(fix=None, _=None):
    def embed(_, steps):
        steps = steps.float() if fix else steps.to(BF16)  # <-
        return (steps[:, None] * 0.5 ** torch.arange(8.0)).sin()

    nn.Sequential(Wrapped(embed))(torch.tensor([981, 333, 17]))


@planted("stalled sum", "add", "backward", "0")
def a_layer_that_is_used_many_times(fix=None, _=None):
    model, rows = nn.Sequential(nn.Linear(4, 4)), torch.rand(400, 1, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(model, optimizer, lambda m: sum(m(row).float().sum() for row in rows), fix, BF16, 1)


@planted("underflow", "", "backward", None)
def gradients_with_no_loss_scale(fix=None, finding=None):
    model, x = mlp(), torch.randn(64, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    settings = {"loss_scale": finding.scale} if fix else {}
    train(model, optimizer, lambda model: model(x).float().mean() * 1e-4, fix, F16, **settings)


@planted("underflow", "normalize")
def a_zero_row_is_normalised(fix=None, _=None):
    x = torch.randn(4, 8, dtype=F16)
    x[1] = 0
    with under(fix):
        F.normalize(x)  # <-


@planted("underflow", "", "step")
def adam_in_float16(fix=None, _=None):
    model, x = mlp().half(), torch.randn(8, 16, dtype=F16)
    train(model, torch.optim.Adam(model.parameters()), lambda m: m(x).float().mean(), fix)


def gathers(gather, dtype, fix):
    table = torch.randn(4, 8, dtype=dtype, requires_grad=True)
    with under(fix):
        rows = gather(table, torch.zeros(10_000, dtype=torch.long))
    rows.backward(torch.ones_like(rows))


@planted("stalled sum", "embedding", "backward")
def embedding_gradient(fix=None, _=None):
    gathers(lambda table, index: F.embedding(index, table), BF16, fix)  # <-


@planted("stalled sum", "index", "backward")
def indexing_gradient(fix=None, _=None):
    gathers(lambda table, index: table[index], F16, fix)  # <-


@planted("stalled sum", "take", "backward")
def take_gradient(fix=None, _=None):
    gathers(lambda table, index: table.take(index), BF16, fix)  # <-


@planted("stalled sum", "add", is_in_code=True)
def a_sum_in_a_loop(fix=None, _=None):
    total, one = torch.zeros(4, dtype=BF16), torch.ones(4, dtype=BF16)
    total = total.float() if fix else total
    for _ in range(400):
        total += one  # <-


@planted("stalled sum", "accumulate_grad", "backward", "0")
def many_micro_batches(fix=None, _=None):
    model, x = nn.Sequential(nn.Linear(4, 4, bias=False)).bfloat16(), torch.rand(1, 4, dtype=BF16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if fix:
        model, optimizer = hw.prepare(model, optimizer, policy=fix)
    for _ in range(300):
        loss = model(x).sum()
        optimizer.backward(loss) if fix else loss.backward()


@planted("rounding", "matmul")
def positions_in_an_outer_product(fix=None, _=None):
    positions, rates = torch.arange(4096.0), 0.5 ** torch.arange(8.0)
    with under(fix, BF16):
        angles = positions[:, None] @ rates[None]  # <-
    angles.cos()


@planted("rounding", "to", module="0")
def a_rotary_buffer_that_was_cast(fix=None, _=None):
    def rotary(module, x):
        rates = module.rates.float()  # <-
        return x * torch.outer(torch.arange(len(x)).float(), rates).cos().to(x.dtype)

    model = nn.Sequential(Wrapped(rotary, rates=0.87 ** torch.arange(8.0)))
    if fix:
        model = hw.prepare(model, policy=fix)
    else:
        with torch.utils._python_dispatch._disable_current_modes():  # As when it is loaded.
            model.bfloat16()
    model(torch.randn(2048, 8, dtype=BF16))


@planted("rounding", "to", is_in_code=True)
def a_signal_on_a_large_offset(fix=None, _=None):
    x = 1000 + torch.randn(64, 16)
    x = x.float() if fix else x.bfloat16()  # <-
    F.layer_norm(x, (16,))


@planted("small update", "", "step", "0")
def steps_too_small_for_the_weights(fix=None, _=None):
    model, x = (
        nn.Sequential(nn.LayerNorm(16, bias=False)).bfloat16(),
        torch.randn(8, 16, dtype=BF16),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    train(model, optimizer, lambda model: model(x).float().square().mean(), fix)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


class Mended(Product):
    forward = staticmethod(
        torch.amp.custom_fwd(Product.forward, device_type="cpu", cast_inputs=torch.float32)
    )
    backward = staticmethod(torch.amp.custom_bwd(Product.backward, device_type="cpu"))


@planted("dtype mismatch", "Product", "backward", "1", is_in_code=True)
def a_function_that_saves_mixed_types(fix=None, _=None):
    def layer(module, x):
        return (Mended if fix else Product).apply(x, module.weight)  # <-

    model = nn.Sequential(nn.Linear(8, 8), Wrapped(layer, weight=torch.randn(8, 8)))
    with torch.autocast("cpu", BF16):
        loss = model(torch.randn(4, 8)).float().sum()
    with contextlib.suppress(*[] if fix else [RuntimeError]):
        loss.backward()


@planted("non-finite data", "linear", module="0", is_in_code=True)
def a_nan_in_the_batch(fix=None, _=None):
    model, x = mlp(), torch.randn(8, 16)
    x[3, 5] = float("nan")
    x = torch.nan_to_num(x, 0.0, 0.0, 0.0) if fix else x
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, lambda model: model(x).float().mean(), None, BF16)  # <-


@planted("invalid", "sqrt", is_in_code=True)
def the_root_of_a_negative_number(fix=None, _=None):
    x = torch.randn(8, 16, dtype=BF16)
    x = x.float().clamp(min=1e-12) if fix else x
    x.sqrt().mean()  # <-
