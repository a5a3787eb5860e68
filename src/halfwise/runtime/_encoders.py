"""Making `nn.TransformerEncoder` give what it gives in plain inference.

There it skips padded places, and returns zeros for them. Under a function mode, and in an export,
it takes the path for training, which computes something at those places. A model that pools over
them would change.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from halfwise.policy import Args, Kwargs

# An encoder in inference asks this of its input, once the padding has passed its checks.
IS_NESTED: Any = Tensor.is_nested.__get__  # type: ignore[attr-defined]
_FORWARD = nn.TransformerEncoder.forward.__code__


@contextlib.contextmanager
def zeros_at_padding(model: nn.Module) -> Iterator[None]:
    """Make each encoder in a model act as in inference, with ops that can be exported."""
    with contextlib.ExitStack() as hooks:
        for encoder in model.modules():
            if isinstance(encoder, nn.TransformerEncoder) and _skips_padding(encoder):
                last = encoder.layers[-1].register_forward_hook(_zeroed, with_kwargs=True)
                hooks.enter_context(last)
                for layer in () if getattr(encoder, "mask_check", True) else encoder.layers:
                    hooks.enter_context(layer.register_forward_pre_hook(_cut, with_kwargs=True))
        yield


def answer_is_nested(args: Args, kwargs: Kwargs, mode: Any) -> bool:
    """The handler of `is_nested`. It is the one sign of an encoder that was not prepared."""
    source, caller = args[0], sys._getframe(2)
    while caller.f_code.co_name == "__torch_function__" and caller.f_back:
        caller = caller.f_back
    if caller.f_code is _FORWARD and not source.is_nested and caller.f_locals["mask"] is None:
        encoder = caller.f_locals["self"]
        inputs = source, *encoder.layers[0].parameters()
        is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        if not is_trained and _skips_padding(encoder):
            PaddedCall(encoder, caller, mode.padded_calls)
    return source.is_nested


class PaddedCall:
    """Hooks on an encoder's layers, for one call of it. Other threads may be making others.

    It stays in `running` until it ends, so that it can be closed if a layer raises.
    """

    def __init__(
        self, encoder: nn.TransformerEncoder, frame: FrameType, running: list["PaddedCall"]
    ) -> None:
        self._frame, self._running, self._left = frame, running, len(encoder.layers)
        self._hooks: list[Any] = []
        running.append(self)
        for layer in dict.fromkeys(encoder.layers):
            self._hooks.append(layer.register_forward_pre_hook(self._before, with_kwargs=True))
            self._hooks.append(layer.register_forward_hook(self._after, with_kwargs=True))

    def close(self) -> None:
        self._running.remove(self)
        while self._hooks:
            self._hooks.pop().remove()

    # A thread that runs a hook just as it is removed gives it no keywords, hence `*rest`.
    def _before(self, layer: nn.Module, *rest: Any) -> Any:
        if _encoder_call() is not self._frame:
            return None
        (x,), given = _cut(layer, *rest)
        return (_zeroed(layer, (), given, x),), given  # What is skipped may be NaN.

    def _after(self, layer: nn.Module, *rest: Any) -> Any:
        if _encoder_call() is not self._frame:
            return None
        self._left -= 1
        if self._left:
            return None
        self.close()
        return _zeroed(layer, *rest)


def _skips_padding(encoder: nn.TransformerEncoder) -> bool:
    return (
        getattr(encoder, "use_nested_tensor", False)
        and torch.backends.mha.get_fastpath_enabled()
        and not torch.overrides.has_torch_function(tuple(encoder.layers[0].parameters()))
    )


def _encoder_call() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not _FORWARD:
        frame = frame.f_back
    return frame


def _padding(x: Tensor, given: dict[str, Any]) -> Tensor | None:
    """Return the mask of a layer's call, if the encoder may skip what it marks."""
    if _encoder_call() is None:  # A subclass may call the layers itself, and then skips nothing.
        return None
    return given["src_key_padding_mask"] if given["src_mask"] is None and x.ndim == 3 else None


def _cut(_: object, args: tuple[Any, ...], given: dict[str, Any]) -> Any:
    """Without `mask_check`, it takes each row's padding to be at the end, wherever it is."""
    if (mask := _padding(args[0], given)) is None:
        return None
    places = torch.arange(mask.shape[1], device=mask.device)
    return args, given | {"src_key_padding_mask": places >= (mask == 0).sum(1, keepdim=True)}


def _zeroed(_: object, __: object, given: dict[str, Any], out: Any) -> Any:
    if (mask := _padding(out, given)) is None:
        return out
    padded = mask != 0
    is_skipped = (padded == (padded.cumsum(1) > 0)).all()  # All the padding ends its row.
    return out.masked_fill((padded & is_skipped)[..., None], 0.0)
