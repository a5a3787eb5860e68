"""Sums, norms and extremes, where the stock kernel's care depends on the arguments."""

import math

from torch import Tensor

from halfwise.ops._floats import as_numbers
from halfwise.ops._op import Floats, Op, provides
from halfwise.policy import Args, Kind, Kwargs

_LONGEST_IN_ORDER = 1 << 20


@provides("needs_float64", "norm frobenius_norm dist dot vdot normalize cosine_similarity")
def _is_long(op: Op, args: Args, kwargs: Kwargs, source: Tensor) -> bool:
    """On the CPU these add one term after another: the norm of 1e8 numbers is 1% short."""
    if not source.is_cpu or source.numel() <= _LONGEST_IN_ORDER:
        return False
    dims = as_numbers(op.argument(args, kwargs, "dim"))
    sizes = [source.shape[dim] for dim in dims if -source.dim() <= dim < source.dim()]
    return not sizes or math.prod(sizes) > _LONGEST_IN_ORDER


@provides("needs_float64", "logcumsumexp")
def _has_float64(op: Op, args: Args, kwargs: Kwargs, source: Tensor) -> bool:
    """Its derivatives subtract large logarithms."""
    return source.is_cpu or source.is_cuda


@provides("kind_for", "max min median nanmedian")
def _shares_among_ties(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
    """Only the form that takes the whole tensor divides its gradient among equal values."""
    return Kind.SUM if len(args) + len(kwargs) == 1 else Kind.STOCK


@provides("kind_for", "coalesce to_dense")
def _adds_repeats(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
    return Kind.SUM if floats[0].is_sparse and not floats[0].is_coalesced() else Kind.STOCK
