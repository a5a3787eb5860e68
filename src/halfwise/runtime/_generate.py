"""What a prepared module runs in place of its `generate`, so that its passes share their casts."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from halfwise._compat import torch_dispatch
from halfwise._compat.torch_compile import never_a_frame, not_a_frame
from halfwise.policy import Policy
from halfwise.runtime._compiler import expect_compilation
from halfwise.runtime._flags import half_types
from halfwise.runtime._forward import stand_ins
from halfwise.runtime._handle import Handle
from halfwise.runtime._mode import current_mode, entered
from halfwise.runtime._scope import Rules, Scope

_NAME = "generate"


class Generate:
    """Runs the real one in a float32 block, which only watches for writes to the weights.

    So sampling, callbacks and other models keep their types.
    """

    __module__ = "halfwise.pickled"

    def __init__(self, module: nn.Module) -> None:
        self._module = Handle(module, _NAME)
        self.__name__ = _NAME

    def __reduce__(self) -> tuple[Any, ...]:
        return Generate, (self._module.get(),)

    @property
    def __self__(self) -> Any:
        return self._module.get()

    @property
    def __func__(self) -> Callable[..., Any]:
        return getattr(type(self._module.get()), _NAME)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The real `generate`. `inspect.signature` follows this name."""
        return types.MethodType(self.__func__, self.__self__)

    @not_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module.get()
        generate = getattr(type(module), _NAME)
        if is_dynamo_compiling() or (block := _block_for(module)) is None:
            return generate(module, *args, **kwargs)
        try:
            block.__enter__()
            return generate(module, *args, **kwargs)
        finally:
            block.__exit__()


@never_a_frame
def _block_for(module: nn.Module) -> entered | None:
    is_island = torch_dispatch.autocast_depth() > 0 and not half_types()
    is_half = any(own.rules.policy.dtype != torch.float32 for own in stand_ins(module).values())
    if current_mode() or is_island or not is_half:
        return None
    expect_compilation(is_in_scope=False)
    return entered(Scope(Rules(Policy("float32", accumulate="float32")), False), None)


def wrap_generate(module: nn.Module) -> None:
    """Stand in for the `generate` of a module's class, if it has one and nothing else does."""
    is_inherited = _NAME not in vars(module) and hasattr(type(module), _NAME)
    if is_inherited and inspect.isfunction(inspect.getattr_static(type(module), _NAME)):
        vars(module)[_NAME] = Generate(module)


def unwrap_generate(module: nn.Module) -> None:
    if isinstance(vars(module).get(_NAME), Generate):
        del vars(module)[_NAME]
