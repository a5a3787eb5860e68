"""A precision policy in Lightning, the Transformers `Trainer` and Accelerate.

Each framework is imported when its name here is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from halfwise.integrations import (
    _bitsandbytes as _bitsandbytes,
    _transformers_caches as _transformers_caches,
    _transformers_norms as _transformers_norms,
    _trl_head as _trl_head,
)
from halfwise.integrations._transformers_methods import ModelMethod as ModelMethod
from halfwise.integrations._transformers_models import LanguageLoss as LanguageLoss

__all__ = ["LightningPrecision", "prepare_accelerator", "prepare_trainer"]

# The module of each name, and the extra that installs what it imports.
_HOMES = {
    "LightningPrecision": ("_lightning", "lightning"),
    "prepare_accelerator": ("_accelerate", "transformers"),
    "prepare_trainer": ("_transformers", "transformers"),
}
_FRAMEWORKS = ("accelerate", "lightning", "transformers")


def _load(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, extra = _HOMES[name]
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _FRAMEWORKS:
            raise
        raise ModuleNotFoundError(
            f"{name} needs {package}. Run: pip install 'halfwise[{extra}]'", name=package
        ) from None


if TYPE_CHECKING:
    from halfwise.integrations._accelerate import prepare_accelerator
    from halfwise.integrations._lightning import LightningPrecision
    from halfwise.integrations._transformers import prepare_trainer
else:
    __getattr__ = _load
