"""Saving a Transformers model whose weights are of several types.

Importing this does not import Transformers.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from halfwise.runtime import ADAPTERS, Adapter, Handle

_SAVE = "save_pretrained"


class SavePretrained:
    """Stands as a model's `save_pretrained`, so that its config's type holds every digit.

    Transformers writes the type of the first weight, and `from_pretrained` rounds all to that.
    """

    __module__ = "halfwise.pickled"

    def __init__(self, model: nn.Module) -> None:
        self._model = Handle(model, _SAVE)

    def __reduce__(self) -> tuple[Any, ...]:
        return SavePretrained, (self._model.get(),)

    @property
    def __wrapped__(self) -> Any:
        """The real method. `inspect.signature` follows this name."""
        model = self._model.get()
        return type(model).save_pretrained.__get__(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model.get()

        def float32_first(recurse: bool = True) -> Iterator[nn.Parameter]:
            weights = type(model).parameters(model, recurse)
            return iter(sorted(weights, key=lambda weight: weight.dtype != torch.float32))

        # Mending the file afterwards would be too late for `push_to_hub=True`.
        vars(model)["parameters"] = float32_first
        try:
            _retype_parts(model.config, model.dtype)
            return self.__wrapped__(*args, **kwargs)
        finally:
            del vars(model)["parameters"]


def _retype_parts(config: Any, dtype: torch.dtype) -> None:
    """The config of a part, such as a text model, still has the type that it was loaded in."""
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            part.dtype = dtype
            _retype_parts(part, dtype)


def _attach(module: nn.Module) -> None:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if isinstance(module, kind) and _SAVE not in vars(module):
        vars(module)[_SAVE] = SavePretrained(module)


def _detach(module: nn.Module) -> None:
    if isinstance(vars(module).get(_SAVE), SavePretrained):
        del vars(module)[_SAVE]


ADAPTERS.append(Adapter(lambda module, policy: None, _attach, _detach))
