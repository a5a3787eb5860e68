"""The policy value."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, final

import torch

from halfwise._core import type_name
from halfwise.policy import _file
from halfwise.policy._choices import ACCUMULATORS, OUTPUTS, PRODUCTS, WEIGHTS, choose, choose_dtype
from halfwise.policy._rules import OpRule, checked_modules, checked_ops

_FIELDS = ("dtype", "weights", "accumulate", "ops", "modules", "strict", "outputs", "products")


@final
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Policy:
    """Which type each op runs in, and how weights are stored. An immutable value.

    Args:
        dtype: `float16`, `bfloat16`, or `float32` for no casts; a `torch.dtype` or its name.
        weights: `"float32"`; `"master"` for float32 weights whose half copies are kept between
            steps; `"stochastic"` for bfloat16 weight matrices and optimizer state.
        accumulate: `"float32"`; `"float64"` to widen float32 sums too; `"native"` for stock
            kernels. The variable `HALFWISE_ACCUMULATE` sets the default.
        ops: op name or glob -> `"half"`, `"wide"`, `"float32"`, `"follow"`, or a condition: a
            `halfwise.policy.When`, a list of them, or a function of the call's arguments that
            returns a rule or `None`. A wide product has half operands and a float32 result.
        modules: module path glob -> `"float32"`, `"wide"` or `"half"`. Beats `ops`.
        strict: raise `PrecisionError` when a `follow` op that `ops` does not name gets mixed
            float types.
        outputs: which of a prepared model's output layers are wide: `"auto"` for those of up to
            4,096 features, unless the policy is strict; `"float32"` for all; `"half"` for none.
            `"loss"` is as `"float32"`, but a language model that is given labels returns its loss
            and no logits, and never holds them.
        products: `"half"`; `"int8"` or `"float8"` for 8-bit operands in large linear layers,
            apart from output layers and those that `modules` or `ops` give a rule.

    Raises:
        ValueError: an op or a value is unknown. The message suggests the nearest valid one.
        TypeError: a field is unknown, or has the wrong type.

    Example:
        >>> Policy("fp16", ops={"softmax": "float32"}, modules={"head": "float32"})
    """

    __module__ = "halfwise"

    dtype: torch.dtype
    weights: str
    accumulate: str
    ops: Mapping[str, OpRule]
    modules: Mapping[str, str]
    strict: bool
    outputs: str
    products: str

    def __init__(
        self,
        dtype: torch.dtype | str = "bfloat16",
        *,
        weights: str = "float32",
        accumulate: str | None = None,
        ops: Mapping[str, Any] | None = None,
        modules: Mapping[str, str] | None = None,
        strict: bool = False,
        outputs: str = "auto",
        products: str = "half",
        **unknown: Any,
    ) -> None:
        for key in unknown:
            try:
                choose("policy field", key, _FIELDS)
            except ValueError as error:
                raise TypeError(error) from None
            raise TypeError(f"Unknown policy field {key!r}. Write it in lower case.")
        if not isinstance(strict, bool):
            raise TypeError(f"strict must be true or false, not {strict!r}.")
        fields = {
            "dtype": choose_dtype(dtype),
            "weights": choose("weights", weights, WEIGHTS),
            "accumulate": accumulator(accumulate),
            "ops": MappingProxyType(checked_ops(ops)),
            "modules": MappingProxyType(checked_modules(modules)),
            "strict": strict,
            "outputs": choose("outputs", outputs, OUTPUTS),
            "products": choose("products", products, PRODUCTS),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        if self.weights == "stochastic" and self.dtype != torch.bfloat16:
            raise ValueError(
                f"weights='stochastic' needs bfloat16, not {type_name(self.dtype)}: optimizer "
                "state needs its range. Use dtype='bfloat16', or weights='master'."
            )
        if self.products != "half" and self.dtype == torch.float32:
            raise ValueError(
                f"products={self.products!r} needs a half type for the products' results, not "
                "float32. Use dtype='bfloat16', or products='half'."
            )

    def replace(self, **changes: Any) -> "Policy":
        """Return a copy with some fields changed."""
        return Policy(**{**self._fields(), **changes})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as TOML. The file is replaced whole or not at all."""
        _file.write(path, self._fields())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Read a policy file. A fault in it is a `ValueError` that names the file and the cause."""
        try:
            return cls(**_file.read(path, _FIELDS))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None
        except RecursionError:
            raise ValueError(f"{os.fspath(path)}: {_file.TOO_DEEP}") from None

    def _fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _FIELDS}
        fields.update(dtype=type_name(self.dtype), ops=dict(self.ops), modules=dict(self.modules))
        for name, default in ("outputs", "auto"), ("products", "half"):
            if fields[name] == default:  # Without these, 0.1.0 can read the file too.
                del fields[name]
        return fields

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Policy, **self._fields()), ()

    def __hash__(self) -> int:
        tables = frozenset(self.ops), frozenset(self.modules.items())
        words = self.weights, self.accumulate, self.outputs, self.products
        return hash((self.dtype, self.strict, words, tables))

    def __repr__(self) -> str:
        fields = self._fields()
        shown = [repr(fields.pop("dtype"))]
        shown += [
            f"{key}={value!r}" for key, value in fields.items() if value != _DEFAULTS.get(key)
        ]
        return f"Policy({', '.join(shown)})"


_DEFAULTS = {
    "weights": "float32",
    "accumulate": "float32",
    "ops": {},
    "modules": {},
    "strict": False,
}

PolicyLike = Policy | torch.dtype | str


def as_policy(value: PolicyLike) -> Policy:
    """Return the policy that a policy, a dtype or a dtype's name stands for."""
    if isinstance(value, Policy):
        return value
    if isinstance(value, os.PathLike) or str(value).lower().endswith(".toml"):
        raise ValueError(f"{value!r} looks like a file. Read it with Policy.load(path).")
    if not isinstance(value, str | torch.dtype):
        raise TypeError(f"Expected a Policy, a dtype or a dtype's name, not {value!r}.")
    return Policy(value)


def accumulator(value: str | None) -> str:
    """Return the accumulator that `value` names, or the environment's default for `None`."""
    if value is not None:
        return choose("accumulate", value, ACCUMULATORS)
    default = os.environ.get("HALFWISE_ACCUMULATE", "").strip() or "float32"
    return choose("HALFWISE_ACCUMULATE", default, ACCUMULATORS)
