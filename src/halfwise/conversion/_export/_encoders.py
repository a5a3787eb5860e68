"""Making `nn.TransformerEncoder` export as it runs in inference.

There it skips padded places, and returns zeros for them. Export takes the path for training, which
computes something at those places, so a model that pools over them would change.
"""

import contextlib
import functools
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
                hook = functools.partial(_zeroed, getattr(encoder, "mask_check", True))
                hooks.callback(
                    encoder.layers[-1].register_forward_hook(hook, with_kwargs=True).remove
                )
        yield


def _skips_padding(encoder: nn.TransformerEncoder) -> bool:
    return (
        getattr(encoder, "use_nested_tensor", False)
        and torch.backends.mha.get_fastpath_enabled()
        and not torch.overrides.has_torch_function(tuple(encoder.layers[0].parameters()))
    )


def _zeroed(is_checked: bool, _: object, __: object, given: dict[str, Any], out: Any) -> Any:
    # A subclass may call the layers itself, and then skips nothing.
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    if nn.TransformerEncoder.forward.__code__ not in callers:
        return out
    mask: Tensor | None = given["src_key_padding_mask"]
    if mask is None or given["src_mask"] is not None or out.ndim != 3:
        return out
    padded = mask != 0
    if is_checked:  # It skips only if all the padding is at the ends of the rows.
        padded = padded & (padded == (padded.cumsum(1) > 0)).all()
    return out.masked_fill(padded[..., None], 0.0)
