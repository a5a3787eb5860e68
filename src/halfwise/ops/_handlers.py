"""The general handler, which finds a call's rule, settles its types and runs it.

It knows no op's name: what is special to one is in its `Op`. `_shortcuts` serves most calls.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch
from halfwise.ops._compute import compute, compute_fused, compute_in_place, compute_wide, stock
from halfwise.ops._floats import (
    FLOATS,
    HALVES,
    finite_mask,
    float_tensors,
    half_type,
    map_call,
    widest,
)
from halfwise.ops._op import Floats, Op
from halfwise.ops._wide import addends, features
from halfwise.policy import (
    RULES,
    Args,
    Kind,
    Kwargs,
    Policy,
    choose,
    holds,
    op_rules,
    with_torch_names,
)

_SIMPLE = (Kind.STOCK, Kind.PROMOTING)
_MAY_BE_WIDE = (Kind.PRODUCT, Kind.COMPOSITE)


class Settings(NamedTuple):
    """All that a handler depends on, apart from the half type, which is in torch's autocast."""

    is_float32: bool  # the policy's type
    accumulate: str
    strict: bool
    rule: str | None  # the running module's
    keeps_copies: bool
    ruling: Policy | None  # the policy, if its `ops` has entries
    wide_up_to: float = 0  # in an output layer, the most features of a half product that is wide
    products: str = "half"  # the policy's, except in an output layer
    any_rows: bool = False  # whether a layer takes 8 bits however few its rows, as when it is tuned


class Shared(Protocol):
    """A set of tensors, by id."""

    def __contains__(self, key: object, /) -> bool: ...

    def offer(self, tensor: Tensor) -> None:
        """Add a tensor that has just been made."""

    def read(self, tensor: Tensor, half: torch.dtype) -> Tensor:
        """Return the cast of one that was offered."""


class Context(Protocol):
    """What a handler asks of the runtime."""

    # For each weight, by id, that half ops read just once in a pass: see `note_read`.
    read_once: dict[int, int]
    # What an 8-bit layer made of its input. It is emptied whenever that may have been written.
    last_input: list[Any]

    @property
    def shared(self) -> Shared:
        """The tensors whose readers share one cast."""

    def note_read(self, weight: Tensor, most_inputs: int) -> None:
        """Note that torch's autocast can cast this weight, for inputs with fewer elements."""

    def narrow(self, tensor: Tensor, half: torch.dtype, keeps: bool) -> Tensor | None:
        """Cast an input of a half op. Give `None` for a weight that the type cannot hold."""

    def holds_copies(self) -> bool:
        """Tell whether `narrow` holds each weight's cast for later passes."""

    def mixed_types(self, op: Op, args: Args, kwargs: Kwargs) -> Exception:
        """Return a strict policy's error."""


Handler = Callable[[Args, Kwargs, Context], Any]


class General:
    """Runs any call of one op, under one set of settings."""

    __slots__ = ("entries", "op", "settings")

    def __init__(self, op: Op, settings: Settings) -> None:
        self.op, self.settings = op, settings
        self.entries = op_rules(settings.ruling.ops, op.name) if settings.ruling else []
        if op.kind not in _MAY_BE_WIDE:  # A glob or a module passes such an op by.
            self.entries = [entry for entry in self.entries if entry != "wide"]
            self.settings = settings._replace(rule=None) if settings.rule == "wide" else settings

    @property
    def fixed_rule(self) -> str | None:
        """The policy's rule for every call, or the table's; `None` if there are conditions."""
        first = self.settings.rule or (self.entries[0] if self.entries else self.op.rule)
        is_output = self.settings.wide_up_to and self.op.kind is Kind.PRODUCT
        return first if isinstance(first, str) and first != "wide" and not is_output else None

    @property
    def is_ruled(self) -> bool:
        """Whether the policy's `modules` or `ops` have anything to say of this op."""
        return bool(self.settings.rule or self.entries)

    def chosen_rule(self, args: Args, kwargs: Kwargs, half: torch.dtype | None) -> str | None:
        """Return the rule that the policy's `modules` or `ops` give this call, if any."""
        if half is None and not self.settings.is_float32:  # This is an island.
            return None
        return self.settings.rule or (self.rule_in_ops(args, kwargs) if self.entries else None)

    def rule_in_ops(self, args: Args, kwargs: Kwargs) -> str | None:
        op = self.op
        for entry in self.entries:
            if isinstance(entry, str):
                return entry
            if callable(entry):
                if (rule := entry(*args, **kwargs)) is not None:
                    return choose(f"rule from the function for {op.name!r}", rule, RULES)
                continue
            for condition in entry:
                if holds(condition, op.name, op.func, args, kwargs):
                    return condition.rule
        return None

    def __call__(self, args: Args, kwargs: Kwargs, context: Context) -> Any:
        op, settings = self.op, self.settings
        floats = float_tensors((*args, *kwargs.values()) if kwargs else args)
        if not floats:
            return op.func(*args, **kwargs)
        half = half_type(floats[0])
        rule = chosen = self.chosen_rule(args, kwargs, half)
        if rule is None:
            special = half and op.rule_for and op.rule_for(op, args, kwargs, floats)
            if half and op.needs_float32 and op.needs_float32(op, args, kwargs, floats):
                special = "float32"
            rule = special or (op.rule if half else "follow")
        is_wide = (rule == "wide" or settings.wide_up_to) and self._is_wide(
            rule, args, kwargs, floats
        )
        if rule == "wide":
            rule = "half" if is_wide else op.rule
        dtypes = {tensor.dtype for tensor in floats}
        # torch's autocast is on only so that other code can see it. The casts are ours to make.
        with torch_dispatch.without_autocast():
            if half and op.with_finite_addend:
                if op.kind is not Kind.PRODUCT:
                    target = floats[0] if op.in_place else kwargs.get("out")
                    if target is not None and target.dtype in HALVES:
                        args, kwargs = op.with_finite_addend(op, args, kwargs, target.dtype)
                elif rule == "half" and not op.in_place and torch.float64 not in dtypes:
                    args, kwargs = op.with_finite_addend(op, args, kwargs, half)
            if rule == "follow" and op.kind in _SIMPLE and len(dtypes) == 1:
                return self._in_one_type(args, kwargs, floats[0].dtype, half)
            is_strict = settings.strict and (half is not None or settings.is_float32)
            is_checked = is_strict and rule == "follow" and not chosen
            if is_checked and len(_deciding(op, args, kwargs, floats)) > 1:
                raise context.mixed_types(op, args, kwargs)
            if rule == "half" and (half is None or torch.float64 in dtypes):
                rule = "follow" if half else "float32"
            if rule != "half" and settings.accumulate != "float64" and dtypes.isdisjoint(HALVES):
                is_mixed = half and torch.float64 not in dtypes
                return compute_wide(op, args, kwargs) if is_mixed else op.func(*args, **kwargs)
            if is_wide and rule == "half" and not op.in_place:
                rule = "wide"
            if kwargs.get("out") is not None:
                return self._into(args, kwargs, rule, half, context)
            return self._run(args, kwargs, floats, rule, half, context)

    def _is_wide(self, rule: str, args: Args, kwargs: Kwargs, floats: Floats) -> bool:
        op = self.op
        if op.kind is not Kind.PRODUCT or rule != "half":
            return op.kind is Kind.PRODUCT and rule == "wide"
        return not op.unfused and features(op, args, kwargs, floats) <= self.settings.wide_up_to

    def _in_one_type(
        self, args: Args, kwargs: Kwargs, dtype: torch.dtype, half: torch.dtype | None
    ) -> Any:
        op = self.op
        if op.kernel and half and self.settings.accumulate != "native":
            result = op.kernel(*args, **(kwargs and with_torch_names(kwargs)))
            if result is not NotImplemented:
                return result
        if op.with_finite_constants and dtype in HALVES:
            args, kwargs = op.with_finite_constants(op, args, kwargs, dtype)
        return stock(op, args, kwargs, op.in_place)

    def _run(
        self,
        args: Args,
        kwargs: Kwargs,
        floats: Floats,
        rule: str,
        half: torch.dtype | None,
        context: Context,
    ) -> Any:
        op, accumulate = self.op, self.settings.accumulate
        in_place = op.in_place or kwargs.get("inplace") is True
        if in_place and not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        if in_place and not (args and isinstance(args[0], Tensor) and args[0].dtype in FLOATS):
            return op.func(*args, **kwargs)

        if rule == "wide":
            assert half is not None
            dtype, kept = torch.float32, addends(op, args, kwargs)
            if narrowed := self._narrowed(args, kwargs, floats, half, kept, context):
                args, kwargs = narrowed
                if op.wide_product and accumulate != "float64":
                    result = op.wide_product(*args, **kwargs)
                    if result is not NotImplemented:
                        return result
        elif rule == "half":
            assert half is not None
            dtype = half
            if op.after_casts or any(tensor.dtype != half for tensor in floats):
                narrowed = self._narrowed(args, kwargs, floats, half, [*args[:in_place]], context)
                dtype = half if narrowed else torch.float32
                args, kwargs = narrowed or (args, kwargs)
        else:
            dtype = widest(_deciding(op, args, kwargs, floats))
            if rule == "float32":
                dtype = widest([dtype, torch.float32])
            elif op.kind is Kind.PROMOTING and all(t.dim() or t.dtype == dtype for t in floats):
                return stock(op, args, kwargs, in_place)
        stored = args[0].dtype if in_place else dtype
        if op.with_finite_constants and stored in HALVES:
            args, kwargs = op.with_finite_constants(op, args, kwargs, stored)
        if op.unfused:
            return compute_fused(op, args, kwargs, dtype, accumulate)
        return (compute_in_place if in_place else compute)(op, args, kwargs, dtype, accumulate)

    def _narrowed(
        self,
        args: Args,
        kwargs: Kwargs,
        floats: Floats,
        half: torch.dtype,
        kept: Floats,
        context: Context,
    ) -> tuple[Args, Kwargs] | None:
        """Cast the inputs to `half`, apart from the `kept` ones and those that would be ruined.

        Return `None` if a weight does not fit.
        """
        op, keeps = self.op, self.settings.keeps_copies
        if op.kind is Kind.NORM:
            kept = kept or floats[1:]
        elif op.kept_wide:
            kept = kept or op.kept_wide(op, args, kwargs, floats)
        mask, too_large = op.mask and op.mask(op, args, kwargs), []

        def cast(tensor: Tensor) -> Tensor:
            if tensor.dtype == half or (kept and any(tensor is other for other in kept)):
                return tensor
            is_mask = tensor is mask or (op.with_finite_constants and not tensor.dim())
            result = finite_mask(tensor, half) if is_mask else context.narrow(tensor, half, keeps)
            if result is None:
                too_large.append(tensor)
            return tensor if result is None else result

        narrow_args, kwargs = map_call(cast, args, kwargs)
        if too_large:
            return None
        return op.after_casts(op, args, narrow_args) if op.after_casts else narrow_args, kwargs

    def _into(
        self, args: Args, kwargs: Kwargs, rule: str, half: torch.dtype | None, context: Context
    ) -> Any:
        """Serve `out=`: the result is the one without it, stored in the type that `out` has."""
        out, rest = kwargs["out"], {key: value for key, value in kwargs.items() if key != "out"}
        floats = float_tensors((*args, *rest.values()))
        if not floats:
            return self.op.func(*args, **kwargs)
        targets = [out] if isinstance(out, Tensor) else list(out)
        if rule == "follow" and any(t.dtype in FLOATS - HALVES for t in targets):
            rule = "float32"
        if self.op.with_finite_constants and targets[0].dtype in HALVES:
            args, kwargs = self.op.with_finite_constants(self.op, args, kwargs, targets[0].dtype)
            rest = {key: kwargs[key] for key in rest}
        result = self._run(args, rest, floats, rule, half, context)
        values = [result] if isinstance(result, Tensor) else list(result)
        for target, value in zip(targets, values, strict=True):
            if not torch.can_cast(value.dtype, target.dtype):
                return self.op.func(*args, **kwargs)  # This raises PyTorch's own error.
            (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
        return out if isinstance(out, Tensor) else type(result)(targets)


def _deciding(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> set[torch.dtype]:
    """Return the types that a `follow` op follows."""
    if op.kind is Kind.NORM:
        source = args[0] if args else kwargs.get("input")
        return {(source if isinstance(source, Tensor) else floats[0]).dtype}
    # As in PyTorch, a tensor with no dimensions counts as a number.
    return {tensor.dtype for tensor in floats if tensor.dim()} or {t.dtype for t in floats}
