"""torch's own autocast state, which we set so that other code can read it and turn it off."""

import functools

import torch

Flags = tuple[list[tuple[str, bool, torch.dtype]], bool]


@functools.cache
def _devices() -> list[str]:
    # With no argument, `torch.is_autocast_enabled` asks about CUDA, even in a build without it.
    devices = ["cpu", "cuda"]
    accelerator = torch.accelerator.current_accelerator()
    if (
        accelerator
        and accelerator.type != "cuda"
        and torch.amp.is_autocast_available(accelerator.type)
    ):
        devices.append(accelerator.type)
    return devices


def current_flags() -> Flags:
    """Return the state on this thread."""
    states = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _devices()]
    return states, torch.is_autocast_cache_enabled()


def set_flags(dtype: torch.dtype) -> Flags:
    """Turn autocast on for a half type, or off for float32. Return the state before."""
    before = current_flags()
    on = dtype != torch.float32
    # Cached casts go stale when the weights are updated inside the block.
    restore_flags(([(device, on, dtype if on else old) for device, _, old in before[0]], False))
    return before


def restore_flags(flags: Flags) -> None:
    """Put back an earlier state."""
    states, cache = flags
    for device, enabled, dtype in states:
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(cache)
