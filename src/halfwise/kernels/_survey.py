"""Checking a kernel's arguments once for each form: their devices, types, shapes and strides.

One native call reads the form and the addresses of any number of tensors. What was worked out for
that form is then looked up, so nothing that is kept can go stale.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.kernels import _dispatch

Survey = Callable[..., tuple[Any, Any]]


def _surveyor() -> Survey:
    exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    try:
        return _dispatch.binary.Surveyor(exchange, Tensor, torch.nn.Parameter).survey
    except (AttributeError, TypeError, ValueError):  # Every call is then checked in full.
        return lambda *_: (None, None)


# survey(tensors, views) returns the form and the addresses; or `None` for both, unless each is
# `None` or a plain tensor. Those after the first `views` are weights or state, and never negated.
survey = _surveyor()


class Memo(dict[Any, Any]):
    """What was worked out for each form. Ever new shapes cannot make it grow without end."""

    def __init__(self, most: int = 4096) -> None:
        self._most = most

    def __setitem__(self, key: Any, value: Any) -> None:
        if len(self) >= self._most:
            self.clear()
        super().__setitem__(key, value)


def routine_kernels() -> Any:
    """Return the native kernels if none were asked for by name, and nothing watches ops."""
    return None if torch_tensors.is_watched() or _dispatch.are_forced() else _dispatch.best
