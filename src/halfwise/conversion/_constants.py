"""What a half type does to a constant."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

CHUNK = 1 << 20


class Contents(NamedTuple):
    """A constant, as a half type sees it."""

    largest: float  # finite magnitude
    overflows: bool
    underflows: bool  # as a whole, it loses more than two roundings' worth
    has_tiny: bool  # some element is off by over 1%
    filling: float | None  # what every element is, if they are all the same

    @property
    def fits(self) -> bool:
        return not (self.overflows or self.underflows)


def inspect(chunks: Iterable[Any], dtype: torch.dtype) -> Contents:
    """Describe the numbers in some arrays."""
    info = torch.finfo(dtype)
    step = info.tiny * info.eps  # between subnormal numbers
    largest = squares = lost = 0.0
    has_tiny, ends = False, set[float]()
    for chunk in chunks:
        numbers = np.asarray(chunk, np.float64).ravel()
        if numbers.size and len(ends) < 2:
            ends |= {float(numbers.min()), float(numbers.max())}
        sizes = np.abs(numbers)
        if not math.isfinite(peak := float(sizes.max(initial=0.0))):
            sizes = sizes[np.isfinite(sizes)]
            peak = float(sizes.max(initial=0.0))
        largest = max(largest, peak)
        squares += float(np.einsum("i,i", sizes, sizes))
        small = sizes[sizes < info.tiny]
        errors = np.abs(small - np.rint(small / step) * step)
        lost += float(np.square(errors).sum())
        has_tiny = has_tiny or bool((errors > 0.01 * small).any())
    underflows = lost > squares * info.eps**2
    filling = ends.pop() if len(ends) == 1 else None
    return Contents(largest, largest > info.max, underflows, has_tiny, filling)
