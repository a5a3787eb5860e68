"""Stand-ins for the methods of a Transformers model that would undo what `prepare` did.

Importing this does not import Transformers.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from halfwise.runtime import ADAPTERS, Adapter, Forward, Handle, forward_of

_Method = Callable[..., Any]


def _save(model: Any, stock: _Method, /, *args: Any, **kwargs: Any) -> Any:
    """Save with a type in the config that holds every digit.

    Transformers writes the type of the first weight, and `from_pretrained` rounds all to that.
    """

    def float32_first(recurse: bool = True) -> Iterator[nn.Parameter]:
        weights = type(model).parameters(model, recurse)
        return iter(sorted(weights, key=lambda weight: weight.dtype != torch.float32))

    # Mending the file afterwards would be too late for `push_to_hub=True`.
    vars(model)["parameters"] = float32_first
    try:
        _retype_parts(model.config, model.dtype)
        return stock(*args, **kwargs)
    finally:
        del vars(model)["parameters"]


def _retype_parts(config: Any, dtype: torch.dtype) -> None:
    """The config of a part, such as a text model, still has the type that it was loaded in."""
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            part.dtype = dtype
            _retype_parts(part, dtype)


def _choose_kernels(model: Any, stock: _Method, /, *args: Any, **kwargs: Any) -> Any:
    """Keep the policy on the layers whose `forward` Transformers resets.

    It does so in a pretrained model at each switch between `train` and `eval`, kernels or none.
    """
    before = {module: forward for module in model.modules() if (forward := forward_of(module))}
    try:
        return stock(*args, **kwargs)
    finally:
        for module, old in before.items():
            chosen = vars(module).get("forward")
            if chosen == old.custom:
                vars(module)["forward"] = old
            elif not isinstance(chosen, Forward):
                new = vars(module)["forward"] = Forward(module, old.rules, old.path, old.rule)
                new.scope = old.scope


_METHODS: dict[str, _Method] = {
    "save_pretrained": _save,
    "set_use_kernels": _choose_kernels,
    "reset_kernels": _choose_kernels,
}


class ModelMethod:
    """Stands as one of those methods, for one model."""

    __module__ = "halfwise.pickled"

    def __init__(self, model: nn.Module, name: str) -> None:
        self._model, self.__name__ = Handle(model, name), name

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelMethod, (self._model.get(), self.__name__)

    @property
    def __wrapped__(self) -> _Method:
        """The real method. `inspect.signature` follows this name."""
        model = self._model.get()
        return getattr(type(model), self.__name__).__get__(model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _METHODS[self.__name__](self._model.get(), self.__wrapped__, *args, **kwargs)


def _attach(module: nn.Module) -> None:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for name in _METHODS if isinstance(module, kind) else ():
        if name not in vars(module) and hasattr(type(module), name):
            vars(module)[name] = ModelMethod(module, name)


def _detach(module: nn.Module) -> None:
    for name in _METHODS:
        if isinstance(vars(module).get(name), ModelMethod):
            del vars(module)[name]


ADAPTERS.append(Adapter(lambda module, policy: None, _attach, _detach))
