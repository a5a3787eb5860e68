"""How `integrations` replaces another library's code where that would defeat a fused kernel."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from halfwise.policy import Policy


class Adapter(NamedTuple):
    """Each function is given every module, and passes over those that are not its library's."""

    # Returns a function to run in place of the module's `forward`, or `None`.
    forward: Callable[[nn.Module, Policy], Callable[..., Tensor] | None]
    attach: Callable[[nn.Module], None] = lambda module: None
    detach: Callable[[nn.Module], None] = lambda module: None


# Filled as `halfwise` is imported.
ADAPTERS: list[Adapter] = []


def fused_forward(module: nn.Module, policy: Policy) -> Callable[..., Tensor] | None:
    """Return a function to run in place of the module's `forward`, if there is one."""
    return next(filter(None, (adapter.forward(module, policy) for adapter in ADAPTERS)), None)


def adapt(module: nn.Module) -> None:
    for adapter in ADAPTERS:
        adapter.attach(module)


def unadapt(module: nn.Module) -> None:
    for adapter in ADAPTERS:
        adapter.detach(module)
