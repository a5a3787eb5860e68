"""Finding the weights that float16 cannot hold, where looking at each cast would be too slow."""

import torch
from torch import Tensor, nn

from halfwise._compat import torch_tensors

_LARGEST = torch.finfo(torch.float16).max


def too_large(weights: list[Tensor]) -> set[Tensor]:
    """Return those that have a value beyond float16's range. It waits once for each device."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for weight in weights:
        is_read = torch_tensors.is_ordinary(weight) and not weight.is_meta
        if is_read and weight.dtype in (torch.float32, torch.bfloat16) and weight.numel():
            by_device.setdefault(weight.device, []).append(weight)
    found = set()
    for group in by_device.values():
        ends = torch.stack([end.float() for w in group for end in w.detach().aminmax()])
        sizes = ends.view(-1, 2).abs().amax(1).tolist()
        found |= {weight for weight, size in zip(group, sizes, strict=True) if size > _LARGEST}
    return found


def holders_of_large_weights(model: nn.Module) -> set[nn.Module]:
    """Return the modules that hold such a weight."""
    large = too_large(list(model.parameters()))
    modules = model.modules() if large else ()
    return {m for m in modules if not large.isdisjoint(m.parameters(recurse=False))}
