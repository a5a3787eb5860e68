"""Softmax and the norms, forward plus backward, on about 6M bfloat16 elements.

Usage: python benchmarks/layers.py [--odd]

`--odd` times awkward shapes instead, which have no target.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timing import Row, compare, show
from torch import Tensor

import halfwise as hw

IMAGES = (32, 64, 56, 56)
TOKENS = (8192, 768)


class Case(NamedTuple):
    op: str
    shape: tuple[int, ...]
    channels_last: bool = False
    dim: int = -1

    def __str__(self) -> str:
        layout = ", channels-last" if self.channels_last else ""
        dim = "" if self.dim == -1 else f", dim {self.dim}"
        return f"{self.op} {'x'.join(map(str, self.shape))}{dim}{layout}"


CASES = [
    *(Case(op, (6144, 1024)) for op in ("softmax", "log_softmax")),
    *(Case(op, IMAGES, dim=1) for op in ("softmax", "log_softmax")),
    *(Case(op, TOKENS) for op in ("layer_norm", "rms_norm")),
    *(
        Case(op, IMAGES, channels_last)
        for op in ("group_norm", "instance_norm", "batch_norm")
        for channels_last in (False, True)
    ),
]
ODD_CASES = [
    *(
        Case(op, (2_000_000 // width, width))
        for op in ("softmax", "layer_norm")
        for width in (2, 10, 24, 64)
    ),
    *(Case(op, (16, 128_000)) for op in ("softmax", "log_softmax", "layer_norm")),
    Case("softmax", (2048, 1024), dim=0),
    Case("softmax", (64, 10_000, 3), dim=1),
    Case("softmax", (100_000, 5, 4), dim=1),
    *(
        Case(op, shape, channels_last)
        for op in ("group_norm", "batch_norm")
        for shape in ((32, 2048, 7, 7), (256, 512, 4, 4), (16, 3, 224, 224))
        for channels_last in (False, True)
    ),
    *(Case(op, (4096, 512)) for op in ("group_norm", "batch_norm")),
    Case("batch_norm", (500_000, 4)),
    *(Case(op, (8, 64)) for op in ("softmax", "layer_norm", "batch_norm")),
]


def layer(case: Case, ours: bool, dtype: torch.dtype) -> tuple[Callable[..., Any], list[Tensor]]:
    """Return the op as a function of its input, and its parameters in `dtype`."""
    op = getattr(F, case.op)
    # Softmax gives half here, as the kernels that it is compared with do.
    op = hw.autocast(hw.Policy("bfloat16", ops={"*softmax": "follow"}))(op) if ours else op
    if "softmax" in case.op:
        return functools.partial(op, dim=case.dim), []
    size = case.shape[-1 if case.op in ("layer_norm", "rms_norm") else 1]
    names = ["weight"] if case.op == "rms_norm" else ["weight", "bias"]
    parameters = {name: torch.randn(size, dtype=dtype, requires_grad=True) for name in names}
    running = {name: torch.ones(size, dtype=dtype) for name in ("running_mean", "running_var")}
    options: dict[str, Any] = {
        "group_norm": {"num_groups": 32 if size % 32 == 0 else 1},
        "instance_norm": {},
        "batch_norm": {"training": True, **running},
    }.get(case.op, {"normalized_shape": (size,)})
    return functools.partial(op, **parameters, **options), list(parameters.values())


def contenders(case: Case, double: bool = False) -> dict[str, Callable[[], object]]:
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    input = torch.randn(case.shape).to(torch.bfloat16, memory_format=layout).requires_grad_()

    def contender(ours: bool, dtype: torch.dtype, widen: bool = False) -> Callable[[], object]:
        op, parameters = layer(case, ours, dtype)
        leaves = [input, *parameters]

        def forward() -> Tensor:
            return op(input.float()).bfloat16() if widen else op(input)

        grad = torch.randn_like(forward())
        if not double:
            return lambda: torch.autograd.grad(forward(), leaves, grad)
        seed = grad.clone().requires_grad_()
        (first,) = torch.autograd.grad(forward(), input, seed, create_graph=True)
        return lambda: torch.autograd.grad(first, [seed, *leaves[:2]], grad, retain_graph=True)

    return {
        "ours": contender(True, torch.float32),
        "the stock half kernel": contender(False, torch.bfloat16),
        **({} if double else {"widen-and-round": contender(False, torch.float32, widen=True)}),
    }


def measure(case: Case, double: bool = False) -> Iterator[Row]:
    peers = contenders(case, double)
    ours = peers.pop("ours")
    # In pairs: whoever follows widen-and-round finds the heap trimmed, and pays its page faults.
    for against, theirs in peers.items():
        ratio = compare(ours, theirs, rounds=7 if double else 21)
        target = 1.5 if against == "widen-and-round" else 1.0
        yield f"{case}{', double backward' * double}", against, ratio, target


def rows() -> Iterator[Row]:
    for case in CASES:
        yield from measure(case)
    for channels_last in (False, True):
        yield from measure(Case("batch_norm", IMAGES, channels_last), double=True)


if __name__ == "__main__":
    against_stock = (row for case in ODD_CASES for row in measure(case) if row[3] == 1.0)
    losses = ((*row[:3], None) for row in against_stock if row[2] < 1)
    show(losses if "--odd" in sys.argv[1:] else rows())
