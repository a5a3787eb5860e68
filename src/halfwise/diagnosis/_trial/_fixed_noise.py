"""Making a model's random ops give the same results whatever their type.

One seed is not enough, since what a kernel draws depends on the type. Eval mode would do too much:
it changes batch normalisation, and what some models return.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfwise._compat import torch_dispatch
from halfwise._core import map_tensors, tensors_in
from halfwise.ops import HALVES, chance_for
from halfwise.policy import Args, Kwargs
from halfwise.testing import leaves_of

_DROPOUTS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, torch.dropout_, torch.feature_dropout, torch.alpha_dropout),
}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_DRAWS = {torch.rand, torch.randn, torch.rand_like, torch.randn_like}
_SAMPLERS = {torch.bernoulli, Tensor.bernoulli, torch.normal, torch.poisson}
# A mode sees these calls, but not the random fill that each makes inside.
_INITS = {nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_}
_FILLS = {Tensor.normal_, Tensor.uniform_, Tensor.exponential_, Tensor.bernoulli_, *_INITS}
# These draw in their Python bodies, which run with the mode set aside unless it is put back.
_BODIES = {f: torch_dispatch.body_of(f) for f in (F.multi_head_attention_forward, F.gumbel_softmax)}
_backward = torch_dispatch.body_of(torch.autograd.backward)


class FixedNoise(TorchFunctionMode):
    """Switches dropout off, and draws other noise in float32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is chance_for:
            return 0.0
        if func in _DROPOUTS:
            return _undropped(func, args, kwargs)
        if func is Tensor.backward:  # A checkpoint must recompute what it computed.
            with torch_dispatch.only_modes([self]):
                return _backward(*args, grad_tensors=kwargs.pop("gradient", None), **kwargs)
        if func in _BODIES:
            with self:
                return _BODIES[func](*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        elif func in _RECURRENT:  # The dropout rate is their only float.
            args = tuple(0.0 if isinstance(value, float) else value for value in args)
        elif func is F.rrelu:  # It draws only for negative values, so one changed sign shifts all.
            kwargs = {**kwargs, "training": False}
        elif func in _SAMPLERS and "out" not in kwargs:
            types = {tensor.dtype for tensor in tensors_in([*args, *kwargs.values()])}
            if types and types <= {*HALVES}:
                args, kwargs = map_tensors(Tensor.float, (args, kwargs))
                return func(*args, **kwargs).to(types.pop())
        elif func in _DRAWS:
            like = args[0] if args else kwargs.get("input")
            dtype = kwargs.get("dtype") or getattr(like, "dtype", None)
            if dtype in HALVES:
                return func(*args, **{**kwargs, "dtype": torch.float32}).to(dtype)
        elif func in _FILLS:
            target, *rest = args or [kwargs.pop("tensor")]
            args = target, *rest
            if target.dtype in HALVES:
                with torch.set_grad_enabled(torch.is_grad_enabled() and func not in _INITS):
                    return target.copy_(func(target.float(), *rest, **kwargs))
        return func(*args, **kwargs)


def _undropped(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Tensor:
    """Return dropout's input: a copy where dropout makes one, since the model may write to it."""
    given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
    drops = given.get("p", 0.5) and given.get("training", given.get("train"))
    is_in_place = func is torch.dropout_ or given.get("inplace")
    return given["input"].clone() if drops and not is_in_place else given["input"]


def backward(loss: Tensor, leaves: list[Tensor]) -> None:
    """Run backward with the mode still on, so that a checkpoint recomputes what it computed.

    Other modes are off, as in any backward. A checkpoint enters the default device's mode again,
    and one that is entered while it is on can never be left.
    """
    try:
        with torch_dispatch.only_modes([FixedNoise()]):
            _backward(loss, retain_graph=True, inputs=leaves)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):  # A reentrant checkpoint refuses `inputs`.
            raise
        # Without `inputs`, backward also reaches the user's tensors that the loss closes over.
        ours = set(map(id, leaves))
        others = [(leaf, leaf.grad) for leaf in leaves_of([loss]) if id(leaf) not in ours]
        for leaf in (*leaves, *(leaf for leaf, _ in others)):
            leaf.grad = None
        try:
            with torch_dispatch.only_modes([FixedNoise()]):
                _backward(loss, retain_graph=True)
        finally:
            for leaf, gradient in others:
                leaf.grad = gradient
