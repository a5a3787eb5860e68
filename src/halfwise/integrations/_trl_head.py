"""TRL's fused output layer, on `linear_log_probs`.

TRL's own reads the layer's weight without calling it, so no rule of the policy would reach it, and
it rounds each logit to half. Importing this does not import TRL.
"""

import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfwise._compat.torch_compile import uncompiled
from halfwise.functional import linear_log_probs
from halfwise.runtime import ADAPTERS, Adapter, autocast, current_scope, forward_of

_FUNCTION = "_ChunkedLogProbFunction"
_STOCK = "_halfwise_stock"
_MOST_LOGITS = 1 << 24


class _Call(NamedTuple):
    """The arguments of TRL's `autograd.Function`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None
    score_ids: Tensor | None
    vocab_size: int | None


class _Head:
    """Stands as that function, for one model's `forward`."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    @uncompiled
    def apply(self, *args: Any) -> Any:
        call = _Call(*args)
        rule = _rule(call.hidden)
        if rule == "float32":
            with autocast(enabled=False):
                return self.stock.apply(call.hidden.float(), *args[1:])
        is_whole = call.support_ids is None and call.score_ids is None
        if rule == "wide" and is_whole and call.logit_scale > 0:
            return _from_unrounded_logits(call)
        return self.stock.apply(*args)


def _rule(hidden: Tensor) -> str | None:
    """Return the output layer's rule, or `None` where no half policy is in force."""
    scope = current_scope()
    if scope is None or scope.rules.policy.dtype == torch.float32:
        return None
    if not torch.is_autocast_enabled(hidden.device.type):
        return None
    model = getattr(scope.owner, "root", lambda: None)()
    layer = getattr(model, "get_output_embeddings", lambda: None)()
    forward = None if layer is None else forward_of(layer)
    if forward is not None and forward.scope.rule in ("float32", "half", "wide"):
        return forward.scope.rule
    return "half" if scope.rules.policy.outputs == "half" else "wide"


def _from_unrounded_logits(call: _Call) -> tuple[Tensor | None, ...]:
    if call.vocab_size is not None:
        bias = None if call.bias is None else call.bias[: call.vocab_size]
        call = call._replace(weight=call.weight[: call.vocab_size], bias=bias)
    wanted = call.outputs
    if "entropy" in wanted or "is_top1" in wanted:
        log_probs, entropy = _log_probs(call, entropy=True)
    else:
        log_probs, entropy = _log_probs(call), None
    with torch.no_grad():
        squares = None
        if "log_sum_sq_probs" in wanted:  # Halving the temperature squares each probability.
            squares = 2 * log_probs - _log_probs(call._replace(temperature=call.temperature / 2))
        means = _mean_logits(call) if "mean_logits" in wanted else None
        is_top = _is_likeliest(call, log_probs, entropy) if "is_top1" in wanted else None
    return log_probs, entropy if "entropy" in wanted else None, squares, means, is_top, None


def _log_probs(call: _Call, entropy: bool = False) -> Any:
    cap, scale = call.final_logit_softcapping, call.logit_scale
    return linear_log_probs(
        call.hidden,
        call.weight,
        call.targets,
        linear_bias=call.bias,
        temperature=call.temperature / scale,
        softcap=None if cap is None else cap / scale,
        entropy=entropy,
    )


def _is_likeliest(call: _Call, log_probs: Tensor, entropy: Any) -> Tensor:
    """Tell whether each target has the largest logit, for TRL's log."""
    # The largest probability is at least exp(-entropy), so most rows need no second product.
    result = log_probs > -math.log(2)
    is_open = ~result & (log_probs > -entropy - 1e-3)
    best = _of_logits(call, call.hidden[is_open], lambda logits: logits.argmax(-1))
    result[is_open] = best == call.targets[is_open]
    return result


def _mean_logits(call: _Call) -> Tensor:
    """Return each row's mean logit, for TRL's log."""
    cap, scale = call.final_logit_softcapping, call.logit_scale
    if cap is not None:
        means = _of_logits(call, call.hidden, lambda y: (y.float() * (scale / cap)).tanh().mean(-1))
        return means * (cap / call.temperature)
    means = (call.hidden.float() * call.weight.mean(0, dtype=torch.float32)).sum(-1)
    means += 0 if call.bias is None else call.bias.mean(dtype=torch.float32)
    return means * (scale / call.temperature)


def _of_logits(call: _Call, rows: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    parts = rows.split(max(256, _MOST_LOGITS // len(call.weight)))
    return torch.cat([reduce(F.linear(part, call.weight, call.bias)) for part in parts])


def _attach(module: nn.Module) -> None:
    """Give the model a `forward` with TRL's code, in which the function's name means a `_Head`."""
    forward = forward_of(module)
    stock: Any = getattr(forward and forward.custom, "__func__", None)
    if forward is None or _FUNCTION not in getattr(getattr(stock, "__code__", 0), "co_names", ()):
        return
    function = stock.__globals__.get(_FUNCTION)
    if not isinstance(function, type) or not _takes_known_arguments(function):
        return
    # Dynamo would look the names up in the module that `__name__` names.
    names = {name: value for name, value in stock.__globals__.items() if name != "__name__"}
    names[_FUNCTION] = _Head(function)
    code = stock.__code__.replace()  # What Dynamo compiles for a code object needs its globals.
    own = types.FunctionType(code, names, None, stock.__defaults__, stock.__closure__)
    own.__kwdefaults__ = stock.__kwdefaults__
    functools.update_wrapper(own, stock)
    vars(own)[_STOCK] = stock
    forward.custom = types.MethodType(own, module)


def _takes_known_arguments(function: Any) -> bool:
    return tuple(inspect.signature(function.forward).parameters)[1:] == _Call._fields


def _detach(module: nn.Module) -> None:
    if stock := getattr(vars(module).get("forward"), _STOCK, None):
        vars(module)["forward"] = types.MethodType(stock, module)


ADAPTERS.append(Adapter(lambda module, policy: None, _attach, _detach))
