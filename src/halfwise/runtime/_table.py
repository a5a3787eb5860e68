"""The table from function to handler. Scopes with equal settings share one, filled on first use."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_dispatch
from halfwise.ops import (
    HALVES,
    General,
    Handler,
    Op,
    Settings,
    describe,
    finite_mask,
    float_tensors,
    follows_defaults,
    half_type,
    handler_for,
    map_call,
)
from halfwise.policy import Args, Kind, Kwargs
from halfwise.runtime import _observer
from halfwise.runtime._cast_sites import CASTS
from halfwise.runtime._copies import GIVE_ADDRESS, may_write_unseen
from halfwise.runtime._encoders import IS_NESTED, answer_is_nested
from halfwise.runtime._float32_products import Watching, cast_handler
from halfwise.runtime._gradient_hooks import unscale_for_hooks
from halfwise.runtime._loss_only import deferring
from halfwise.runtime._results import expect_backward
from halfwise.runtime._scope import OUTPUT_LAYER, OUTPUT_RULES, Scope

BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
TO_NUMPY = (Tensor.numpy, Tensor.__array__)
_QUERIES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda")),
}
# The most features of an output layer that is wide. A larger one's result takes much memory.
_WIDE_UP_TO = {"auto": 4096, "float32": math.inf, "loss": math.inf, "half": 0}
# Stands for a function that returns no tensor, so that the mode has nothing at all to do.
QUERY: Any = object()


class Table(dict[Callable[..., Any], Handler | None]):
    """`None` stands for the function itself."""

    def __init__(
        self, settings: Settings, locates: str | None, is_observed: bool, is_narrow: bool
    ) -> None:
        # `locates` says which ops must find their module first: "all", or only linear "layers".
        self._settings, self._locates, self._is_observed = settings, locates, is_observed
        # This holds for all of a strict policy, even where its check is off, as in a composite op.
        self._is_narrow = is_narrow
        self.watching = Watching(self, QUERY)
        self.defers_logits = bool(settings.wide_up_to) and follows_defaults(settings)

    def __missing__(self, func: Callable[..., Any]) -> Handler | None:
        op = describe(func, self._is_narrow)
        has_rule = "::" in op.name and General(op, self._settings).entries
        handler: Handler | None
        if func in CASTS:
            handler = None if self._is_narrow else cast_handler(func)
        elif op.kind is Kind.UNTOUCHED and not has_rule:
            handler = _untouched(op, self._settings)
        elif self._locates == "all" or (self._locates and op.eight_bits):
            handler = functools.partial(_located, func)
        elif op.kind is Kind.COMPOSITE:
            general = General(op, self._settings)
            handler = functools.partial(_composite, general)
            handler = op.handler(op, general, handler) if op.handler else handler
        else:
            handler = (_foreign if has_rule else handler_for)(op, self._settings)
            if self._is_observed:
                handler = _observer.announcing(op, handler)
            elif func is F.linear and self.defers_logits:
                handler = functools.partial(deferring, General(op, self._settings), handler)
        self[func] = handler
        return handler


_shared = functools.lru_cache(maxsize=256)(Table)


def table_for(scope: Scope, is_located: bool = False) -> Table:
    """Return a scope's table. `is_located` says that it already has its module's rule."""
    rules, owner = scope.rules, scope.owner
    keeps, is_observed = owner is not None and owner.keeps_copies, _observer.is_watched()
    is_located = is_located or owner is not None
    key = scope.strict, scope.rule, scope.accumulate, keeps, is_located, is_observed
    if (table := rules.tables.get(key)) is None:
        policy, is_output = rules.policy, scope.rule in OUTPUT_RULES
        settings = Settings(
            policy.dtype == torch.float32,
            scope.accumulate or policy.accumulate,
            scope.strict,
            None if is_output else scope.rule,
            keeps,
            policy if policy.ops else None,
            _WIDE_UP_TO[policy.outputs] if scope.rule == OUTPUT_LAYER else 0,
            "half" if is_output else policy.products,
            rules.any_rows,
        )
        which = "all" if policy.modules else "layers"
        locates = which if rules.needs_modules and not is_located else None
        table = rules.tables[key] = _shared(settings, locates, is_observed, policy.strict)
    return table


def _located(func: Callable[..., Any], args: Args, kwargs: Kwargs, mode: Any) -> Any:
    """Find the running module first: a model that was not prepared does not announce it."""
    handler = table_for(mode.scope.located(), is_located=True)[func]
    assert handler is not None
    return handler(args, kwargs, mode)


def _composite(general: General, args: Args, kwargs: Kwargs, mode: Any) -> Any:
    """Run the body of a Python op with the mode still on, so that rules reach inside it."""
    floats = float_tensors((*args, *kwargs.values()))
    half = half_type(floats[0]) if floats else None
    rule = general.chosen_rule(args, kwargs, half)
    if kwargs.get("options") is not None:
        rule = "float32"  # Chunked `linear_cross_entropy` is one opaque op, with its own sums.
    if half == torch.float16 and rule != "float32" and floats[0].dtype != torch.float64:
        for name in {"attn_mask", "key_padding_mask"} & kwargs.keys():
            kwargs[name] = finite_mask(kwargs[name], half)
    if rule == "float32":
        args, kwargs = map_call(_widened, args, kwargs)
    # The types inside are not the user's to fix, so the body is not strict.
    with mode.inside(mode.scope._replace(strict=False, rule=None if rule == "follow" else rule)):
        return torch_dispatch.body_of(general.op.func)(*args, **kwargs)


def _foreign(op: Op, settings: Settings) -> Handler:
    """Another library's op is left as it is, unless the policy's `ops` gives the call a rule."""
    general, plain = General(op, settings), _untouched(op, settings)
    assert plain is not None

    def handler(args: Args, kwargs: Kwargs, mode: Any) -> Any:
        if not general.rule_in_ops(args, kwargs):
            return plain(args, kwargs, mode)
        mode.copies.forget(float_tensors((*args, *kwargs.values())), for_good=False)
        try:
            return general(args, kwargs, mode)
        finally:  # It may have written the weights that it was given.
            mode.copies.forget(float_tensors((*args, *kwargs.values())), for_good=False)

    return handler


def _untouched(op: Op, settings: Settings) -> Handler | None:
    """Return the handler of a function that takes no rule, if the runtime has to know of it."""
    func: Any = op.func
    if op.handler:
        return handler_for(op, settings)
    if func in BACKWARD:
        return functools.partial(_backward, func)
    if func is Tensor.register_hook:
        return _register_hook
    if func == IS_NESTED:
        return answer_is_nested
    if func in _QUERIES:
        return QUERY
    takes_float32 = op.name.startswith(("quantized::", "quantized_"))
    if not (may_write_unseen(func) or takes_float32):
        return None

    def handler(args: Args, kwargs: Kwargs, mode: Any) -> Any:
        mode.copies.forget(float_tensors((*args, *kwargs.values())), func in GIVE_ADDRESS)
        if takes_float32:
            args, kwargs = map_call(_widened, args, kwargs)
        elif func in TO_NUMPY and args[0].dtype == torch.bfloat16:
            args = (args[0].float(), *args[1:])  # NumPy has no bfloat16.
        return func(*args, **kwargs)

    return handler


def _backward(func: Callable[..., Any], args: Args, kwargs: Kwargs, mode: Any) -> Any:
    mode.copies.clear()
    mode.results.expect_backward()
    if mode.scope.owner and mode.scope.rules.refines:  # Its results are not noted.
        expect_backward(float_tensors(args[:1]))
    with torch_dispatch.without_autocast():
        return func(*args, **kwargs)


def _register_hook(args: Args, kwargs: Kwargs, mode: Any) -> Any:
    unscale_for_hooks(args[0])  # Under any policy: the model's caller may bring a loss scale.
    return Tensor.register_hook(*args, **kwargs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor
