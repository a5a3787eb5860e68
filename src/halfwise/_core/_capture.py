"""Telling when a CUDA graph is being captured: ops are then recorded, and none of them runs."""

import torch

from halfwise._core._errors import PrecisionError, user_line

WARM_UP = "Take a whole step eagerly first, with the same model and optimizer."


def is_capturing() -> bool:
    """Tell whether this thread's stream is being captured. Asking does not start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(cause: str, fix: str) -> None:
    """Raise if a graph is being captured. Call it before doing what a replay could not repeat."""
    if is_capturing():
        raise PrecisionError(
            f"The call at {user_line()} cannot be captured in a CUDA graph: {cause}. {fix}"
        )
