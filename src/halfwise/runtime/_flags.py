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


def half_types() -> list[torch.dtype]:
    """Return the type of each device that has autocast on."""
    return [torch.get_autocast_dtype(d) for d in _devices() if torch.is_autocast_enabled(d)]


def flags_for(dtype: torch.dtype, before: Flags, keeps_islands: bool = False) -> Flags:
    """Return the state with autocast on for a half type, or off for float32.

    With `keeps_islands`, it stays off where it was off.
    """
    states = []
    for device, was_on, old in before[0]:
        on = dtype != torch.float32 and (was_on or not keeps_islands)
        states.append((device, on, dtype if on else old))
    return states, False  # Torch's cached casts go stale when the weights are updated.


def restore_flags(flags: Flags) -> None:
    """Put back an earlier state."""
    states, cache = flags
    for device, enabled, dtype in states:
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(cache)
