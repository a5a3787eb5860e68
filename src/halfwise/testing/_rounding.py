"""Telling rounding from error.

A half run differentiates at the values that its forward pass rounded to. A ReLU there may be on
where float64's is off, and `1 - tanh**2` may have lost every digit: a right gradient can be far
more than 5% from the exact one. So a float64 run can `Follow` the `Record` of the half run, taking
over its forward values wherever they are within rounding of its own. What rounding can still do to
the result is measured by float64 runs that `Round` after every op.
"""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor

from halfwise._core import tensors_in
from halfwise.ops import FLOATS, HALVES
from halfwise.policy import Args, Kwargs, Trait
from halfwise.testing._intercept import NextStep, op_name
from halfwise.testing._tensors import (
    address,
    finite,
    is_dense,
    is_dense_float,
    norm,
    overwrite,
    unit,
)

# How many roundings apart two runs' tensors may be and still count as the same one.
_NEAR = 6
# The runs make different calls in places, so a call may be this far ahead in the record.
_LOOK_AHEAD = 8
# An op that repeats more often than this is a sum in a loop, which should not be done in half.
_REPEATS = 32


class Phase:
    """Counts the backward passes of a run. It is zero during the forward pass."""

    def __init__(self) -> None:
        self.backward_passes = 0


def _key(func: Any, args: Args, inputs: list[Tensor]) -> tuple[Any, ...]:
    numbers = tuple(arg for arg in args if isinstance(arg, int | float))
    return func, numbers, tuple(tensor.shape for tensor in inputs)


def _dense(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if is_dense(tensor)]


def _only_copies(func: Any) -> bool:
    name = op_name(func)
    return func.is_view or name in Trait.COPIES or name in ("copy", "unsafe_view", "fill", "zero")


def _is_followed(func: Any, phase: Phase) -> bool:
    """Backward is under test, so only its masks and a checkpoint's rerun take recorded values."""
    name = op_name(func)
    if _only_copies(func) or "empty" in name:
        return False
    is_mask = name in Trait.COMPARES or name in ("eq", "ne")
    return not phase.backward_passes or torch.is_grad_enabled() or is_mask


class Record:
    """Keeps the inputs and results of a run's forward ops, and notes its narrowest type."""

    def __init__(self, phase: Phase, keeps_values: bool = True) -> None:
        self._keeps_values = keeps_values
        self.calls: dict[tuple[Any, ...], list[tuple[list[Tensor], list[Tensor]]]]
        self.calls = defaultdict(list)
        self.dtypes: set[torch.dtype] = set()
        # For each call, in order: was its result narrow, or narrowed later?
        self.narrowed: dict[tuple[Any, ...], list[bool]] = defaultdict(list)
        self._makers: dict[int, tuple[tuple[Any, ...], int]] = {}
        self._phase = phase

    def __call__(self, call: NextStep, func: Any, args: Args, kwargs: Kwargs) -> Any:
        is_followed = self._keeps_values and _is_followed(func, self._phase)
        inputs = [tensor.clone() for tensor in _dense(args)] if is_followed else []
        result = call(func, args, kwargs)
        outputs = _dense(result)
        self.dtypes.update(tensor.dtype for tensor in outputs if tensor.dtype in FLOATS)
        if inputs:
            self.calls[_key(func, args, inputs)].append((inputs, [t.clone() for t in outputs]))
        if not func.is_view:
            self._note_narrowing(func, args, outputs)
        return result

    def _note_narrowing(self, func: Any, args: Args, outputs: list[Tensor]) -> None:
        is_narrow = any(tensor.dtype in HALVES for tensor in outputs)
        inputs = _dense(args)
        key = (*_key(func, args, inputs), self._phase.backward_passes)
        if is_narrow and op_name(func) in Trait.CASTS:
            for maker, index in filter(None, (self._makers.get(address(t)) for t in inputs)):
                self.narrowed[maker][index] = True
        for tensor in outputs:
            self._makers[address(tensor)] = key, len(self.narrowed[key])
        self.narrowed[key].append(is_narrow)

    def wide_calls(self, other: "Record") -> dict[tuple[Any, ...], list[bool]]:
        """Tell which calls of the `other` run never met a half type here, where both runs agree."""
        return {
            key: [not flag for flag in flags]
            for key, flags in self.narrowed.items()
            if len(flags) == len(other.narrowed.get(key, ()))
        }


class Follow:
    """Gives each forward op the inputs and results that it had in the record, if they are near."""

    def __init__(self, record: Record, dtype: torch.dtype, phase: Phase) -> None:
        self._calls, self._dtype, self._phase = record.calls, dtype, phase
        self._used: Counter[tuple[Any, ...]] = Counter()

    def __call__(self, call: NextStep, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if not _is_followed(func, self._phase):
            return call(func, args, kwargs)
        inputs = _dense(args)
        key = _key(func, args, inputs)
        start = self._used[key]
        candidates = self._calls.get(key, [])[start : start + _LOOK_AHEAD]
        for position, (their_inputs, their_outputs) in enumerate(candidates, start):
            pairs = [p for p in zip(inputs, their_inputs, strict=True) if p[0].is_floating_point()]
            if not all(self._is_near(*pair) for pair in pairs):
                continue
            self._used[key] = position + 1
            if not self._phase.backward_passes or torch.is_grad_enabled():
                for pair in pairs:
                    overwrite(*pair)
            result = call(func, args, kwargs)
            for ours, theirs in zip(_dense(result), their_outputs, strict=False):
                is_choice = pairs and not ours.is_floating_point() and not ours.is_complex()
                if ours.shape == theirs.shape and (is_choice or self._is_near(ours, theirs)):
                    overwrite(ours, theirs)
            return result
        return call(func, args, kwargs)

    def _is_near(self, ours: Tensor, theirs: Tensor) -> bool:
        if not (is_dense_float(ours) and is_dense_float(theirs)):
            return False
        theirs = theirs.to(ours.device, torch.float64)
        gap = norm((ours - theirs).masked_fill_(ours == theirs, 0))
        return bool(gap <= _NEAR * unit(self._dtype) * norm(finite(theirs)))


def rounded(tensor: Tensor, dtype: torch.dtype, stretch: float) -> Tensor:
    """Multiply by `stretch`, round to `dtype`, and divide again.

    Each stretch gives other errors. Unlike added noise, it gives equal values equal errors, which
    then add up as they do in a real run.
    """
    result = (tensor * stretch).to(dtype).to(tensor.dtype) / stretch
    return torch.where(result.isfinite(), result, tensor)


class Round:
    """Rounds the result of every op; of those in `wide_calls`, only to float32."""

    def __init__(
        self,
        dtype: torch.dtype,
        stretch: float,
        phase: Phase,
        wide_calls: dict[tuple[Any, ...], list[bool]] | None = None,
    ) -> None:
        self._dtype, self._stretch, self._phase = dtype, stretch, phase
        self._wide_calls = wide_calls or {}
        self._seen: Counter[tuple[Any, ...]] = Counter()
        self._repeats: Counter[tuple[Any, ...]] = Counter()

    def __call__(self, call: NextStep, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = call(func, args, kwargs)
        if _only_copies(func):
            return result
        key = (*_key(func, args, _dense(args)), self._phase.backward_passes)
        index = self._seen[key]
        self._seen[key] += 1
        is_wide = self._dtype in HALVES and any(self._wide_calls.get(key, [])[index : index + 1])
        dtype = torch.float32 if is_wide else self._dtype
        for tensor in filter(is_dense_float, tensors_in(result)):
            kind = func, tensor.shape, dtype, self._phase.backward_passes
            self._repeats[kind] += 1
            if self._repeats[kind] <= _REPEATS:
                overwrite(tensor, rounded(tensor, dtype, self._stretch))
        return result
