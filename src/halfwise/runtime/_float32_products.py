"""Keeping in float32 a product whose factors the model has just cast to float32, as routers do.

A cast swaps the mode's table for one that watches the next few calls, so no other call pays for
this. Compiled code finds the same casts in its graph.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat import torch_autograd, torch_dispatch
from halfwise.ops import Handler, Op, describe, factors, float_tensors
from halfwise.policy import Args, Kind, Kwargs, op_rules, op_set
from halfwise.runtime._cast_sites import cast_site, names_float32
from halfwise.runtime._scope import OUTPUT_LAYER, Scope

# The result of one of these is as explicitly float32 as its input.
VIEWS = op_set("""
    t mt h mh transpose permute movedim moveaxis swapaxes swapdims adjoint view view_as reshape
    reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as broadcast_to narrow select
    getitem split split_with_sizes chunk unbind contiguous clone detach data to cpu cuda
""")
_MOST_CALLS = 16  # that compute something, between a cast and its product
_MOST_KEPT = 64


class Casts:
    """The tensors that one thread has lately cast to float32, and the views of them.

    The cast of a float32 tensor is that very tensor. Unless the result goes into a variable, it
    counts only for the next call that reads it.
    """

    def __init__(self) -> None:
        # By id: the tensor, and whether it counts for any number of calls.
        self._made: dict[int, tuple[weakref.ref[Tensor], bool]] = {}
        self._unread: set[int] = set()
        self._calls_left = 0
        self._place: Any = None

    def add(self, tensor: Tensor, lasts: bool) -> None:
        self._check_place()
        lasts = lasts or (self.has(tensor) and self._made[id(tensor)][1])
        self._made.pop(id(tensor), None)
        self._made[id(tensor)] = weakref.ref(tensor), lasts
        self._unread.add(id(tensor))
        self._calls_left = _MOST_CALLS
        if len(self._made) > _MOST_KEPT:
            del self._made[next(iter(self._made))]

    def has(self, tensor: Tensor) -> bool:
        entry = self._made.get(id(tensor))
        return entry is not None and entry[0]() is tensor

    def has_all(self, tensors: list[Tensor]) -> bool:
        self._check_place()
        return bool(tensors) and all(map(self.has, tensors))

    def read(self, tensors: list[Tensor]) -> None:
        for key in map(id, tensors):
            self._unread.discard(key)
            if key in self._made and not self._made[key][1]:
                del self._made[key]

    def drop(self, tensor: Tensor) -> None:
        self._made.pop(id(tensor), None)

    def is_over(self) -> bool:
        """Count one call that computed something, and tell whether to stop watching."""
        self._calls_left -= 1
        if self._unread and self._calls_left > 0:
            return False
        for key in self._unread:
            if key in self._made and not self._made[key][1]:
                del self._made[key]
        self._unread.clear()
        return True

    def _check_place(self) -> None:
        """A checkpoint's rerun does not see the casts before it, so its first run must not."""
        hooks = torch_autograd.top_saved_tensor_hooks()
        place = hooks and id(hooks[0]), torch_autograd.forward_grad_enabled()
        if place != self._place:
            self._place = place
            self._made.clear()
            self._unread.clear()


def cast_handler(func: Callable[..., Any]) -> Handler:
    """Return the handler of one of `CASTS`."""

    def handler(args: Args, kwargs: Kwargs, mode: Any) -> Any:
        result = func(*args, **kwargs)
        if getattr(result, "dtype", None) is not torch.float32:
            return result
        if type(args[0]) is nn.Parameter and result is not args[0] and type(result) is Tensor:
            mode.copies.note_widened(args[0], result)
        if names_float32(func, args, kwargs):
            frame = sys._getframe(1)
            while frame.f_back and frame.f_code.co_name in ("__torch_function__", "_watched"):
                frame = frame.f_back
            site = cast_site(func, frame.f_code, frame.f_lasti)
            if site.is_explicit:
                mode.casts.add(result, site.is_stored or result is not args[0])
                mode.table = mode.table.watching
        return result

    return handler


class Watching(dict[Callable[..., Any], Handler | None]):
    """A table with the same handlers as another, which also follows the tensors in `Casts`."""

    def __init__(self, table: Any, query: object) -> None:
        self.watching, self._table, self._query = self, table, query

    def __missing__(self, func: Callable[..., Any]) -> Handler | None:
        op, handler = describe(func), self._table[func]
        is_view = view_name(func) in VIEWS
        if handler is not self._query and (is_view or op.kind is not Kind.UNTOUCHED):
            handler = functools.partial(_watched, self._table, op, is_view, handler)
        self[func] = handler
        return handler


def view_name(func: Callable[..., Any]) -> str:
    """Return the name of an op, or of the attribute that this function reads."""
    is_attribute = getattr(func, "__name__", None) == "__get__"
    name = getattr(func.__self__, "__name__", "") if is_attribute else None  # type: ignore[attr-defined]
    return describe(func).name if name is None else name.lower()


def _watched(
    table: Any, op: Op, is_view: bool, run: Handler | None, args: Args, kwargs: Kwargs, mode: Any
) -> Any:
    casts: Casts = mode.casts
    if is_view:
        was_cast = bool(args) and isinstance(args[0], Tensor) and casts.has_all([args[0]])
        if was_cast:
            casts.read([args[0]])
        result = run(args, kwargs, mode) if run else op.func(*args, **kwargs)
        for view in float_tensors([result]) if was_cast else ():
            if view.dtype is torch.float32:
                casts.add(view, view is not args[0])
        return result
    assert run is not None
    floats = float_tensors((*args, *kwargs.values()) if kwargs else args)
    is_kept = (
        op.kind is Kind.PRODUCT
        and casts.has_all(factors(op, args, kwargs, floats))
        and not is_ruled(op, mode.scope)
    )
    casts.read(floats)
    if op.in_place and floats:
        casts.drop(floats[0])
    if is_kept:
        for tensor in filter(casts.has, floats):  # A loop may come back to these.
            casts.add(tensor, lasts=True)
        with torch_dispatch.without_autocast():
            return run(args, kwargs, mode)
    if casts.is_over():
        mode.table = table
    return run(args, kwargs, mode)


def is_ruled(op: Op, scope: Scope) -> bool:
    """Tell whether the policy's `ops` or `modules` name a product. What they say comes first."""
    policy = scope.rules.policy
    rule = scope.located().rule if policy.modules else scope.rule
    return rule not in (None, OUTPUT_LAYER) or bool(op_rules(policy.ops, op.name))
