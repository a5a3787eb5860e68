"""Saving and seeding the global random generators."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch


def saved_random_state(
    devices: Iterable[torch.device] = (), torch_only: bool = False
) -> Callable[[], None]:
    """Return a function that rewinds PyTorch (the CPU and `devices`), NumPy and Python to now."""
    setters = [functools.partial(torch.set_rng_state, torch.get_rng_state())]
    for device in {device for device in devices if device.type not in ("cpu", "meta")}:
        module = torch.get_device_module(device)
        setters.append(
            functools.partial(module.set_rng_state, module.get_rng_state(device), device)
        )
    if not torch_only:
        setters.append(functools.partial(np.random.set_state, np.random.get_state()))
        setters.append(functools.partial(random.setstate, random.getstate()))

    def rewind() -> None:
        for setter in setters:
            setter()

    return rewind


@contextlib.contextmanager
def seeded(seed: int, torch_only: bool = False) -> Iterator[None]:
    """Seed the global generators, and put them back afterwards. It does not start CUDA."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    rewind = saved_random_state((generator.device for generator in gpus), torch_only)
    try:
        for generator in torch.default_generator, *gpus:
            generator.manual_seed(seed)
        if not torch_only:
            random.seed(seed)
            np.random.seed(seed)
        yield
    finally:
        rewind()
