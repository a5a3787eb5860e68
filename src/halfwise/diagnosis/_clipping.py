"""Noticing gradients that are clipped before a `GradScaler` has unscaled them."""

import math
import re
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfwise.diagnosis import _measure
from halfwise.diagnosis._findings import CLIPPING, STEP
from halfwise.diagnosis._ops import OpCall, floats
from halfwise.diagnosis._records import Suspect
from halfwise.diagnosis._rerun import results
from halfwise.diagnosis._sites import Site
from halfwise.policy import Trait


class Clipping:
    """Follows what is computed from scaled gradients, between backward and their unscaling."""

    def __init__(self, weights: Iterable[Tensor], scale: float) -> None:
        self._weights, self._scale = [weakref.ref(weight) for weight in weights], scale
        # For each storage that comes from the gradients: where it was clipped, if it was.
        self._derived: weakref.WeakKeyDictionary[Any, Site | None] = weakref.WeakKeyDictionary()
        self._sizes: list[tuple[weakref.ref[Tensor], float]] | None = None
        self._is_measured = False  # Python has been given a number that comes from them.

    def before(self, call: OpCall) -> None:
        if self._sizes is None:
            grads = [(ref, grad) for ref in self._weights if (grad := _gradient(ref)) is not None]
            self._sizes = [(ref, _measure.size(grad.float())) for ref, grad in grads]
            self._derived.update({grad.untyped_storage(): None for _, grad in grads})
        if call.op.name == "local_scalar_dense":
            self._is_measured |= any(map(self._is_derived, call.inputs))

    def after(self, call: OpCall, site: Site, returned: Any) -> None:
        given = [tensor for tensor in call.inputs if self._is_derived(tensor)]
        if not given:
            return
        clipped = next(filter(None, (self._derived[t.untyped_storage()] for t in given)), None)
        if self._clips(call):
            clipped = site
        for tensor in floats(results(call, returned)):
            self._derived[tensor.untyped_storage()] = clipped

    def verdict(self, unscaled: Iterable[Tensor]) -> Suspect | None:
        """Return the fault, if these gradients, which are about to be unscaled, were clipped."""
        places = [self._derived.pop(grad.untyped_storage(), None) for grad in unscaled]
        if (site := next(filter(None, places), None)) is None:
            return None
        ids = {id(grad) for grad, place in zip(unscaled, places, strict=True) if place}
        pairs = [(g, size) for ref, size in self._sizes or () if id(g := _gradient(ref)) in ids]
        grads = [grad for grad, _ in pairs if grad is not None]
        before = math.hypot(*(size for _, size in pairs))
        after = math.hypot(*(_measure.size(grad.float()) for grad in grads))
        bound = max(map(_measure.peak, grads), default=0) if site.kernel in Trait.CLAMPS else after
        if not 0 < after < 0.9 * before < math.inf or not is_unscaled_bound(bound, self._scale):
            return None
        written = re.search(r"clip_grad\w+", site.line)
        place = site._replace(phase=STEP, op=written[0] if written else site.op)
        return Suspect(CLIPPING, place, torch.float16, "", 1 - after / before, scale=self._scale)

    def _is_derived(self, value: Any) -> bool:
        return any(tensor.untyped_storage() in self._derived for tensor in floats([value]))

    def _clips(self, call: OpCall) -> bool:
        """Averaging over batches or ranks is not clipping: its factor owes nothing to a norm."""
        if call.op.name in Trait.CLAMPS or call.op.name == "renorm":
            return True
        if call.op.name not in ("mul", "div") or len(call.args) < 2:
            return False
        first, factor = call.args[:2]
        if not isinstance(factor, float):
            return self._is_derived(first) and self._is_derived(factor)
        divisor = factor if call.op.name == "div" or not factor else 1 / factor
        return self._is_measured and 1 < divisor < math.inf and abs(divisor - round(divisor)) > 1e-6


def clamp_bound(call: OpCall) -> float:
    """Return the magnitude that a clamp cuts at, or infinity if it cuts off no large values."""
    low, high = (call.named.get(name) for name in ("min", "max"))
    bounds = [
        -low if isinstance(low, int | float) else 0,
        high if isinstance(high, int | float) else 0,
    ]
    return min((bound for bound in bounds if bound > 0), default=math.inf)


def is_unscaled_bound(bound: float, scale: float) -> bool:
    """Tell whether a bound was meant for true gradients, and was not multiplied by the scale."""
    return bound < math.sqrt(scale)


def _gradient(ref: "weakref.ref[Tensor]") -> Tensor | None:
    weight = ref()
    return next(floats([None if weight is None else weight.grad]), None)
