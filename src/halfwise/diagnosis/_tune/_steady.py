"""Making a model's random ops give the same results whatever their type.

One seed is not enough, since what a kernel draws depends on the type. Eval mode would do too much:
it changes batch normalisation, and what some models return.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from halfwise import _torch
from halfwise.ops._floats import HALVES
from halfwise.policy._arguments import Args, Kwargs

_DROPOUTS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, torch.dropout_, torch.feature_dropout, torch.alpha_dropout),
}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_DRAWS = {torch.rand, torch.randn, torch.rand_like, torch.randn_like}
_FILLS = {Tensor.normal_, Tensor.uniform_, Tensor.exponential_, Tensor.bernoulli_}


class Steady(TorchFunctionMode):
    """Switches dropout off, and draws other noise in float32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        elif func in _RECURRENT:  # The dropout rate is their only float.
            args = tuple(0.0 if isinstance(value, float) else value for value in args)
        elif func in _DRAWS:
            dtype = kwargs.get("dtype") or getattr(args[0] if args else None, "dtype", None)
            if dtype in HALVES:
                return func(*args, **{**kwargs, "dtype": torch.float32}).to(dtype)
        elif func in _FILLS and args[0].dtype in HALVES:
            return args[0].copy_(func(args[0].float(), *args[1:], **kwargs))
        return func(*args, **kwargs)


def backward(loss: Tensor, leaves: list[Tensor]) -> None:
    """Run backward with the mode still on, so that a checkpoint recomputes what it computed."""
    run = _torch.body_of(torch.autograd.backward)
    try:
        with Steady():
            run(loss, retain_graph=True, inputs=leaves)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):  # That kind of checkpoint refuses `inputs`.
            raise
        for leaf in leaves:
            leaf.grad = None
        with Steady():
            run(loss, retain_graph=True)
