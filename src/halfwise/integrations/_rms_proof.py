"""Proving that a module's `forward` is an RMS norm, by running it on symbols.

The code is given nothing but the symbols, and a `torch` that knows only them. So it can have no
effect, and can depend on nothing that the proof does not list. Whatever else it tries fails the
proof.
"""

import functools
import itertools
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from halfwise.ops import HALVES

_TYPES = torch.float32, *HALVES
_SCALES = {(): None, (".weight",): 0.0, ("(.weight+1.0)",): 1.0}


class Proof(NamedTuple):
    """The module gives `x * rsqrt(mean(x * x) + eps) * (weight + offset)`, up to roundings."""

    eps: str  # The attribute's name.
    offset: float | None  # `None` if there is no weight.
    # It holds while the class has these methods and these attributes are true, for these pairs of
    # the input's and the weight's type.
    methods: tuple[tuple[str, Any], ...]
    flags: tuple[str, ...]
    types: tuple[tuple[torch.dtype, torch.dtype], ...] = ()


class _Unknown(Exception):
    """The code did what no RMS norm does."""


class _Symbol:
    """A product of named factors, with its type. A number has no type."""

    def __init__(self, factors: list[str], dtype: torch.dtype | None, *earlier: "_Symbol") -> None:
        self._factors, self.dtype = sorted(factors), dtype
        # Every type that it has passed through.
        self._types: set[torch.dtype | None] = {dtype}.union(*(each._types for each in earlier))

    def __str__(self) -> str:
        return "*".join(self._factors)

    def __bool__(self) -> bool:
        raise _Unknown

    def __eq__(self, other: object) -> bool:
        raise _Unknown

    __hash__ = None  # type: ignore[assignment]

    def __mul__(self, other: "_Symbol") -> "_Symbol":
        return _Symbol(self._factors + other._factors, self._type_with(other), self, other)

    def __add__(self, other: "_Symbol | float") -> "_Symbol":
        other = other if isinstance(other, _Symbol) else _Symbol([str(float(other))], None)
        return _Symbol([_sum(str(self), str(other))], self._type_with(other), self, other)

    def pow(self, exponent: float) -> "_Symbol":
        return {2: self.square, -0.5: self.rsqrt}[exponent]()

    __radd__, __pow__ = __add__, pow

    def square(self) -> "_Symbol":
        return self * self

    def rsqrt(self) -> "_Symbol":
        return _Symbol([f"rsqrt{self}"], self.dtype, self)

    def mean(self, dim: int, keepdim: bool = False) -> "_Symbol":
        return _Symbol([f"mean({self},{dim},{keepdim})"], self.dtype, self)

    def to(self, dtype: torch.dtype | None) -> "_Symbol":
        if dtype not in _TYPES:
            raise _Unknown
        return _Symbol(self._factors, dtype, self)

    def type_as(self, other: "_Symbol") -> "_Symbol":
        return self.to(other.dtype)

    def _type_with(self, other: "_Symbol") -> torch.dtype | None:
        first, second = self.dtype, other.dtype
        return torch.promote_types(first, second) if first and second else first or second

    def float(self) -> "_Symbol":
        return self.to(torch.float32)


class _Setting(_Symbol):
    """An attribute of the module. The proof takes it to be true."""

    def __init__(self, name: str, tested: set[str]) -> None:
        super().__init__([f".{name}"], None)
        self._name, self._tested = name, tested

    def __bool__(self) -> bool:
        self._tested.add(self._name)
        return True


class _Module:
    """Stands for `self`, and notes what is asked of it. Nothing can be stored on it."""

    __slots__ = ("_kind", "_methods", "_read", "_tested", "_weight")

    def __init__(self, kind: type, weight: torch.dtype) -> None:
        self._kind, self._weight = kind, weight
        self._methods: dict[str, Any] = {}
        self._read: set[str] = set()
        self._tested: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._kind, name, None)
        if not isinstance(method, FunctionType):
            self._read.add(name)
            is_weight = name == "weight"
            return _Symbol([".weight"], self._weight) if is_weight else _Setting(name, self._tested)
        if method.__closure__ or method.__globals__.get("torch", torch) is not torch:
            raise _Unknown
        self._methods[name] = method
        names = {"torch": _TORCH, "__builtins__": {}}
        return MethodType(FunctionType(method.__code__, names, name, method.__defaults__), self)


_TORCH = SimpleNamespace(
    **{name: getattr(_Symbol, name) for name in ("mean", "pow", "rsqrt", "square")},
    **{name: getattr(torch, name) for name in ("float", "float32", "float16", "bfloat16")},
)


@functools.lru_cache(maxsize=256)
def prove_rms_norm(kind: type, forward: Any) -> Proof | None:
    """Return the proof for a class with this `forward`, if there is one."""
    proofs = {pair: _proof_for(kind, *pair) for pair in itertools.product(_TYPES, _TYPES)}
    if (proof := proofs[torch.float32, torch.float32]) is None:
        return None
    return proof._replace(types=tuple(pair for pair in proofs if proofs[pair] == proof))


def _proof_for(kind: type, input: torch.dtype, weight: torch.dtype) -> Proof | None:
    module = _Module(kind, weight)
    try:
        result = module.forward(_Symbol(["x"], input))
    except Exception:  # Such as a missing name: the code does something that symbols cannot.
        return None
    if type(result) is not _Symbol or not result._types <= {input, weight, torch.float32, None}:
        return None
    if result.dtype not in (input, torch.float32):
        return None
    for eps, (scale, offset) in itertools.product(module._read, _SCALES.items()):
        root = "rsqrt" + _sum("mean(x*x,-1,True)", f".{eps}")
        # An attribute that has none of these uses was compared with `is`, which cannot be seen.
        is_used = module._read == {eps, *module._tested, *(["weight"] if scale else [])}
        if is_used and result._factors == sorted(["x", root, *scale]):
            return Proof(eps, offset, tuple(module._methods.items()), tuple(sorted(module._tested)))
    return None


def _sum(*terms: str) -> str:
    return f"({'+'.join(sorted(terms))})"
