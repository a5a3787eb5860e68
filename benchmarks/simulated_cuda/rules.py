"""What a real device refuses: tensors on two devices and, if asked, making the host wait."""

from typing import Any

import torch
from torch import Tensor

_COPIES = ("copy_", "_to_copy", "_foreach_copy_")
_LOOKUPS = ("index", "index_put_", "_index_put_impl_")
_TAKE_HOST_TENSORS = (*_COPIES, *_LOOKUPS, "_ctc_loss", "is_set_to", "_pack_padded_sequence")
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_may_wait = True


def set_sync_debug_mode(mode: str) -> None:
    global _may_wait
    _may_wait = mode != "error"


def check(op: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> None:
    name = op.overloadpacket.__name__
    on_host = [tensor for tensor in inputs if not tensor.is_cuda]
    is_written = op._schema.is_mutable and bool(on_host) and on_host[0] is inputs[0]
    is_mixed = len(on_host) < len(inputs) and (is_written or any(t.ndim for t in on_host))
    if is_mixed and name not in _TAKE_HOST_TENSORS:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
    if not _may_wait and _waits(op, name, args, kwargs, inputs):
        raise RuntimeError(f"called a synchronizing CUDA operation: {op}")


def _waits(op: Any, name: str, args: Any, kwargs: Any, inputs: list[Tensor]) -> bool:
    if name in _COPIES:
        places = {tensor.is_cuda for tensor in inputs}
        places |= {kwargs["device"].type == "cuda"} if kwargs.get("device") else set()
        return len(places) > 1 and not (kwargs.get("non_blocking") or any(args[2:]))
    if name in _LOOKUPS:
        return any(i is not None and (i.dtype == torch.bool or not i.is_cuda) for i in args[1])
    return not _READS.isdisjoint(op.tags) and not name.startswith("_ctc")
