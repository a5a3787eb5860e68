"""Making `nn.TransformerEncoder` export as it runs in inference.

There it skips padded places, and returns zeros for them. Export takes the path for training, which
computes something at those places, so a model that pools over them would change.
"""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def zeros_at_padding(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for encoder in model.modules():
            if isinstance(encoder, nn.TransformerEncoder) and _skips_padding(encoder):
                last = encoder.layers[-1].register_forward_hook(_zeroed, with_kwargs=True)
                hooks.enter_context(last)
                for layer in () if getattr(encoder, "mask_check", True) else encoder.layers:
                    hooks.enter_context(layer.register_forward_pre_hook(_cut, with_kwargs=True))
        yield


def _skips_padding(encoder: nn.TransformerEncoder) -> bool:
    return (
        getattr(encoder, "use_nested_tensor", False)
        and torch.backends.mha.get_fastpath_enabled()
        and not torch.overrides.has_torch_function(tuple(encoder.layers[0].parameters()))
    )


def _padding(x: Tensor, given: dict[str, Any]) -> Tensor | None:
    """Return the mask of a layer's call, if the encoder may skip what it marks."""
    # A subclass may call the layers itself, and then skips nothing.
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    if nn.TransformerEncoder.forward.__code__ not in callers:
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
