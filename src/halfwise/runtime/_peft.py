"""Seeing through the wrappers that PEFT puts around a model and its layers.

Importing this does not import PEFT.
"""

import re
from collections.abc import Iterable

from torch import Tensor, nn

from halfwise._compat import torch_modules

_WRAPPERS = re.compile(
    r"(^|\.)(base_model\.model|base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)"
)
# Under these names, a wrapper holds what it wraps.
_LAYERS = ("base_layer", "original_module")
_MODELS = ("base_model", "model")


def is_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def without_wrappers(path: str) -> str:
    """Return a module's path as it was before PEFT wrapped anything on it."""
    return _WRAPPERS.sub("", path).removeprefix(".")


def output_path(path: str) -> str:
    """Return the path of the layer whose result this module gives, or gives a part of."""
    return without_wrappers(path).partition(".lora_B.")[0]


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the model or layer inside PEFT's wrappers, or else the module itself."""
    while is_peft(module):
        children = torch_modules.children_of(module)
        inner = [part for name in (*_LAYERS, *_MODELS) if (part := children.get(name)) is not None]
        if not inner:
            break
        module = inner[0]
    return module


def adapter_weights(modules: Iterable[nn.Module]) -> set[Tensor]:
    """Return the weights that PEFT has added: its adapters, and the layers that it has copied."""
    return {
        weight
        for module in filter(is_peft, modules)
        for name, part in module.named_children()
        if name not in (*_LAYERS, *_MODELS)
        for weight in part.parameters()
    }
