"""How `integrations` replaces another library's code where that would defeat a fused kernel."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from halfwise.policy import Policy
from halfwise.runtime._handle import Handle


class Adapter(NamedTuple):
    """Each function is given every module, and passes over those that are not its library's."""

    # Returns a function to run in place of the module's `forward`, or `None`.
    forward: Callable[[nn.Module, Policy], Callable[..., Tensor] | None]
    attach: Callable[[nn.Module], None] = lambda module: None
    detach: Callable[[nn.Module], None] = lambda module: None


class ModuleForward:
    """A base for a replacement that reads its module, and has the signature of its `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = Handle(module, "forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module = self.module.get()
        return types.MethodType(type(module).forward, module)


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
