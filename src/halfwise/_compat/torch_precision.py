"""PyTorch's process-wide switches that let float32 products run in TF32 or bfloat16."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from halfwise._compat._lookup import private

_precision = private("torch._C._get_fp32_precision_getter")
_set_precision = private("torch._C._set_fp32_precision_setter")

# Each switch follows the broader ones until it is set, so those come first.
_BROAD = [(backend, "all") for backend in ("generic", "cuda", "mkldnn")]
_NARROW = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


@contextlib.contextmanager
def true_float32(runs_user_code: bool = True) -> Iterator[None]:
    """Keep float32 products in float32 on every device, for a while."""
    with contextlib.ExitStack() as end:
        if runs_user_code:
            _turn_off_older_switches(end)
        for switch in _BROAD:
            end.callback(functools.partial(_set_precision, *switch, _precision(*switch)))
            _set_precision(*switch, "none")  # The next ones then show their own settings.
        for switch in _BROAD:
            _set_precision(*switch, "ieee")
        for switch in _NARROW:
            if (before := _precision(*switch)) in ("tf32", "bf16"):
                end.callback(functools.partial(_set_precision, *switch, before))
                _set_precision(*switch, "ieee")
        yield


def _turn_off_older_switches(end: contextlib.ExitStack) -> None:
    """Reading `allow_tf32` raises if it disagrees with `fp32_precision`.

    `cudnn.flags` and `torch.export` read it, so it has to follow. If it disagrees already, the user
    has chosen `fp32_precision`, and it is left alone.
    """
    with contextlib.suppress(RuntimeError):
        if torch.get_float32_matmul_precision() == "medium":
            end.callback(torch.set_float32_matmul_precision, "medium")
            torch.set_float32_matmul_precision("highest")
    for backend in torch.backends.cuda.matmul, torch.backends.cudnn:
        with contextlib.suppress(RuntimeError):
            if backend.allow_tf32:
                end.callback(setattr, backend, "allow_tf32", True)
                setattr(backend, "allow_tf32", False)  # noqa: B010
