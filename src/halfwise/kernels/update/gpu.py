"""Adam and SGD for many tensors: one launch for each way of storing them, and one for the counts.

The operations are those of csrc/kernels/update.cpp, in the same order and correctly rounded.
"""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from halfwise.kernels._triton.launch import Launch, ceil_div, run
from halfwise.kernels._triton.table import add_rows, find_chunk, pointer, upload
from halfwise.kernels.update.gpu_rounding import random_key, random_words, round_with
from halfwise.kernels.update.state import STORAGE_CODES, Gate, Rate, Row

BLOCK = 1024
CHUNK = 4 * BLOCK
_COUNTS = 128
# Four elements to a thread, so that halves and floats share a layout.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}

# The table's columns, after the two that every table has.
_WEIGHT, _GRAD, _COPY, _FIRST, _SECOND, _STEP, _STREAM, _WIDTH = map(tl.constexpr, range(2, 10))

_TYPES = {
    None: None,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
}
_STORAGE = {code: [_TYPES[dtype] for dtype in types] for types, code in STORAGE_CODES.items()}


def adam(
    rows: Sequence[Row],
    gate: Gate,
    lr: Rate,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
) -> bool:
    shrink, decay = (weight_decay, 0.0) if decoupled else (0.0, weight_decay)
    numbers = (beta1, 1 - beta1, beta2, 1 - beta2, eps, beta1 > 0.5)
    logs = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
    return _step("adam", rows, gate, lr, maximize, decay, numbers, (float(shrink), *logs))


def sgd(
    rows: Sequence[Row],
    gate: Gate,
    lr: Rate,
    momentum: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> bool:
    rule = "plain" if momentum == 0 else "nesterov" if nesterov else "momentum"
    return _step(rule, rows, gate, lr, maximize, weight_decay, (momentum,), None)


def _step(
    rule: str,
    rows: Sequence[Row],
    gate: Gate,
    lr: Rate,
    maximize: bool,
    decay: float,
    numbers: tuple[float, ...],
    schedule: tuple[float, ...] | None,
) -> bool:
    device = gate.apply.device
    groups: dict[tuple[int, int], list[tuple[int, ...]]] = {}
    for weight, grad, copy, first, second, step, count, storage, wide_grad, stream in rows:
        entry = count, weight, grad, copy, first, second, step, stream
        groups.setdefault((storage, wide_grad), []).append(entry)
    entries: list[int] = []
    programs = [add_rows(entries, group, CHUNK) for group in groups.values()]
    table = upload(entries, device)

    launches = []
    if isinstance(lr, torch.Tensor) and lr.device == device:
        rates, number = lr, 0.0
    else:
        rates, number = None, float(lr)
    if schedule:
        given, rates = rates, torch.empty((len(rows), 3), dtype=torch.float32, device=device)
        counting = (table, len(rows), gate.apply, rates, given, number, *schedule, _COUNTS)
        launches.append(Launch(_count_steps, ceil_div(len(rows), _COUNTS), counting, _OPTIONS))
    else:
        numbers = (number, *numbers)
    shared = (*gate, rates, -1.0 if maximize else 1.0, float(decay), tuple(map(float, numbers)))
    low = 0
    for ((storage, wide_grad), group), count in zip(groups.items(), programs, strict=True):
        types = (*_STORAGE[storage], tl.float32 if wide_grad else _STORAGE[storage][0])
        arguments = (table, low, low + len(group), *shared, rule, *types, CHUNK, BLOCK)
        launches.append(Launch(_update, count, arguments, _OPTIONS))
        low += len(group)
    return run(device, *launches)


@triton.jit(do_not_specialize=["count", "apply", "given"])
def _count_steps(
    table: tl.tensor,
    count: tl.tensor,
    apply: tl.tensor,
    rates: tl.tensor,
    given: tl.tensor,
    lr: tl.float64,
    shrink: tl.float64,
    log_beta1: tl.float64,
    log_beta2: tl.float64,
    BLOCK: tl.constexpr,
) -> None:
    """Add one to each count of steps, and work out the factors that depend on it or on the rate."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # Broadcast before comparing: the interpreter would broadcast the result as integers.
    live = (rows < count) & (tl.broadcast_to(tl.load(apply), rows.shape) != 0)
    counts = tl.load(table + rows * _WIDTH + _STEP, live, 0).to(tl.pointer_type(tl.float32))
    before = tl.load(counts, live, 0.0)
    step = before.to(tl.float64) + 1
    rate = tl.zeros_like(step) + (lr if given is None else tl.load(given).to(tl.float64))
    tl.store(rates + rows * 3, (rate / _bias(step * log_beta1)).to(tl.float32), live)
    tl.store(rates + rows * 3 + 1, (1 / tl.sqrt(_bias(step * log_beta2))).to(tl.float32), live)
    tl.store(rates + rows * 3 + 2, (1 - rate * shrink).to(tl.float32), live)
    tl.debug_barrier()  # Several warps may hold the same row, and all must read the old count.
    tl.store(counts, before + 1, live)


@triton.jit
def _bias(x: tl.tensor) -> tl.tensor:
    """Return `1 - exp(x)`, without the cancellation."""
    series = 1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6))))
    return tl.where(x > -0.01, -x * series, 1 - tl.exp(x))


@triton.jit(do_not_specialize=["low", "high", "apply", "clip", "seed", "rates"])
def _update(
    table: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    apply: tl.tensor,
    clip: tl.tensor,
    seed: tl.tensor,
    rates: tl.tensor,
    sign: tl.tensor,
    decay: tl.tensor,
    numbers: tl.tuple,
    RULE: tl.constexpr,
    WEIGHT: tl.constexpr,
    COPY: tl.constexpr,
    STATE: tl.constexpr,
    GRAD: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(apply) != 0:
        index, begin, count = find_chunk(table, low, high, _WIDTH, CHUNK)
        row = table + index * _WIDTH
        if RULE == "adam":
            own = rates + index * 3
            factors = numbers, (tl.load(own), tl.load(own + 1), tl.load(own + 2))
        elif rates is not None:
            factors = tl.load(rates).to(tl.float32), numbers[1]
        else:
            factors = numbers
        job = row, begin, count, tl.load(seed), tl.load(clip) * sign, decay, factors
        addresses = tl.load(row + _WEIGHT) | tl.load(row + _GRAD) | tl.load(row + _COPY)
        addresses |= tl.load(row + _FIRST) | tl.load(row + _SECOND)
        if (count % 8 == 0) & (addresses % 16 == 0):
            _update_chunk(job, RULE, WEIGHT, COPY, STATE, GRAD, BLOCK, True)
        else:
            _update_chunk(job, RULE, WEIGHT, COPY, STATE, GRAD, BLOCK, False)


@triton.jit
def _update_chunk(
    job: tl.tuple,
    RULE: tl.constexpr,
    WEIGHT: tl.constexpr,
    COPY: tl.constexpr,
    STATE: tl.constexpr,
    GRAD: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    row, begin, count, seed, factor, decay, factors = job
    weights = pointer(tl.load(row + _WEIGHT), WEIGHT, ALIGNED) + begin
    grads = pointer(tl.load(row + _GRAD), GRAD, ALIGNED) + begin
    firsts = pointer(tl.load(row + _FIRST), STATE, ALIGNED) + begin
    seconds = pointer(tl.load(row + _SECOND), STATE, ALIGNED) + begin
    if COPY is not None:
        copies = pointer(tl.load(row + _COPY), COPY, ALIGNED) + begin
    elif tl.bfloat16 == WEIGHT:
        stream = tl.load(row + _STREAM)
        key, second_key = random_key(seed, stream, 0), random_key(seed, stream, 1)
    if ALIGNED:
        count = count // 8 * 8  # Shows the compiler that the mask splits no wide access.

    done = 0
    while done < count:
        at = tl.multiple_of(done, BLOCK) + tl.arange(0, BLOCK)
        live = at < count
        weight = tl.load(weights + at, live)
        grad = tl.load(grads + at, live)
        if RULE != "plain":
            first = tl.load(firsts + at, live).to(tl.float32)
        if RULE == "adam":
            second = tl.load(seconds + at, live).to(tl.float32)
        value = weight.to(tl.float32)

        grad = grad.to(tl.float32) * factor
        grad = tl.where(decay != 0, grad + value * decay, grad)
        if RULE == "adam":
            value, first, second = _adam(value, grad, first, second, factors)
        else:
            lr, momentum = factors
            if RULE != "plain":
                first = first * momentum + grad
                grad = grad + first * momentum if RULE == "nesterov" else first
            value -= grad * lr

        if COPY is not None:
            tl.store(copies + at, value.to(COPY), live)
        elif tl.bfloat16 == WEIGHT:
            words = random_words(key, begin + at)
            value = round_with(value, words)
            if tl.bfloat16 == STATE and RULE != "plain":
                first = round_with(first, words >> 16)
                if RULE == "adam":
                    second = round_with(second, random_words(second_key, begin + at))
        tl.store(weights + at, value.to(WEIGHT), live)
        if RULE != "plain":
            tl.store(firsts + at, first, live)
        if RULE == "adam":
            tl.store(seconds + at, second, live)
        done += BLOCK


@triton.jit
def _adam(
    value: tl.tensor, grad: tl.tensor, mean: tl.tensor, square: tl.tensor, factors: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    beta1, rest1, beta2, rest2, eps, near_mean = factors[0]
    step_size, unbias, shrink = factors[1]
    # Start from the nearer end, as torch.lerp does.
    change = grad - mean
    mean = tl.where(near_mean != 0, mean + change * rest1, grad - change * beta1)
    square = square * beta2 + grad * rest2 * grad
    value = value * shrink - tl.div_rn(mean * step_size, tl.sqrt_rn(square) * unbias + eps)
    return value, mean, square
