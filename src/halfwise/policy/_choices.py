"""The values that a policy's fields may take, and their spellings."""

from collections.abc import Collection

import torch

from halfwise._core import suggest

RULES = ("half", "wide", "float32", "follow")
MODULE_RULES = ("half", "wide", "float32")
OUTPUTS = ("auto", "float32", "half", "loss")
EIGHT_BITS = {"int8": torch.int8, "float8": torch.float8_e4m3fn}
PRODUCTS = ("half", *EIGHT_BITS)
WEIGHTS = ("float32", "master", "stochastic")
ACCUMULATORS = ("float32", "float64", "native")

_TYPES = ("float16", "bfloat16", "float32")
_SHORT = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_SHORT |= {"fp8": "float8", "float8_e4m3fn": "float8"}


def choose(field: str, value: object, valid: Collection[str]) -> str:
    """Return the valid word that `value` spells, in any letter case."""
    if not isinstance(value, str | torch.dtype):
        raise TypeError(f"{field} must be one of {_listed(valid)}, not {value!r}.")
    word = str(value).strip().lower().removeprefix("torch.")
    word = _SHORT.get(word, word)
    if word not in valid:
        raise ValueError(
            f"Unknown {field} {value!r}.{suggest(word, valid)} Choose from {_listed(valid)}."
        )
    return word


def choose_dtype(value: object, also: tuple[str, ...] = ()) -> torch.dtype:
    """Return the float type that `value` is or names."""
    if isinstance(value, str):
        value = {"half": "float16", "float": "float32"}.get(value.strip().lower(), value)
    return getattr(torch, choose("dtype", value, (*_TYPES, *also)))


def _listed(valid: Collection[str]) -> str:
    return ", ".join(map(repr, valid))
