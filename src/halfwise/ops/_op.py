"""What is known about a function before its arguments are seen, and how a family adds to it."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from halfwise._compat import torch_dispatch
from halfwise.ops._floats import is_eager_cuda_half, wants_gradient
from halfwise.policy import (
    Args,
    Kind,
    Kwargs,
    Trait,
    argument,
    canonical,
    catalogue,
    default_entry,
    is_in_place,
)

Function = TypeVar("Function", bound=Callable[..., Any])
Floats = list[Tensor]
# These share names with ops (`gather`, `normal_`), but write into the tensors they are given.
_NOT_OPS = ("torch.distributed", "torch.nn.init")


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Op:
    """One spelling of an op. Its family fills in the optional parts, with the decorators below."""

    func: Callable[..., Any]
    name: str
    rule: str
    kind: Kind
    in_place: bool = False
    is_narrow: bool = False
    """Whether it is for a strict policy, under which fewer results are float32."""

    # These have the function's own signature. A kernel may return `NotImplemented`.
    kernel: Callable[..., Any] | None = None
    """Our own code, for half inputs."""
    wide_kernel: Callable[..., Any] | None = None
    """Our own code for float32 inputs, where it is faster."""
    wide_product: Callable[..., Any] | None = None
    """Our own code for a float32 result from half operands."""
    unrounded_kernel: Callable[..., Any] | None = None
    """Our own code for a float32 result from half inputs."""
    stand_in: Callable[..., Any] | None = None
    """Runs in place of a stock op that is wrong even in float32."""
    unfused: Callable[..., Any] | None = None
    """The op from simpler ones, for the second derivative that its fused kernel lacks."""

    # The rest take the `Op` first.
    handler: Callable[..., Any] | None = None
    """(the general handler, the usual one) -> a handler to use instead, which may call on them."""
    eight_bits: Callable[..., Any] | None = None
    """The same, around that one, for a policy whose products have 8 bits."""
    in_graph: Callable[..., Any] | None = None
    """(a function that runs a call, args, kwargs) -> its result, in a form that compiles better."""
    rule_for: Callable[["Op", Args, Kwargs, Floats], str | None] | None = None
    """The default rule for a call whose arguments need another than the table's."""
    needs_float32: Callable[["Op", Args, Kwargs, Floats], bool] | None = None
    """Whether a half result would lose the point of a call. A strict policy does not ask."""
    kind_for: Callable[["Op", Args, Kwargs, Floats], Kind] | None = None
    """The kind of one call, if its arguments decide that."""
    suits_cuda: Callable[["Op", Args, Kwargs, Floats], bool] | None = None
    """Whether `Trait.ROUNDS_ONCE_ON_CUDA` holds for a call."""
    cuda_reduction: Callable[["Op", Args, Kwargs], Any] | None = None
    """For `Trait.WIDENS_ON_CUDA`: the float32 result of a half input, or `NotImplemented`."""
    needs_float64: Callable[["Op", Args, Kwargs, Tensor], bool] | None = None
    """Whether the stock float32 kernel's own error would show in a half result."""
    widens: Callable[["Op", Tensor], bool] | None = None
    """Whether a product of half tensors like this one should use the float32 kernel."""
    drops: Callable[["Op", Args, Kwargs], bool] | None = None
    """Whether a call drops values at random, which a rerun on another kernel could not repeat."""
    with_finite_constants: Callable[..., tuple[Args, Kwargs]] | None = None
    """(args, kwargs, dtype) -> the call, with the numbers that it writes made to fit the type."""
    with_finite_addend: Callable[..., tuple[Args, Kwargs]] | None = None
    """The same, for a mask that it adds."""
    mask: Callable[["Op", Args, Kwargs], Any] | None = None
    """The input whose very large values only stand for infinity."""
    written: Callable[["Op", Args, Kwargs], list[Any]] | None = None
    """The inputs that a call updates as a side effect."""
    kept_wide: Callable[["Op", Args, Kwargs, Floats], Floats] | None = None
    """The inputs that the rule `half` does not cast."""
    after_casts: Callable[["Op", Args, Args], Args] | None = None
    """(the arguments as given, as cast) -> the arguments to use."""
    is_sparse: Callable[["Op", Args, Kwargs], bool] | None = None
    """Whether a call's gradient is a sparse tensor."""

    @property
    def reads_numbers(self) -> bool:
        """Whether the numbers among its arguments can decide how a half call is run."""
        return bool(self.with_finite_constants or self.with_finite_addend) or self.name == "mul"

    def argument(self, args: Args, kwargs: Kwargs, name: str) -> Any:
        """Return the value that a call gives `name`; `None` if the op has no such argument."""
        return argument(self.name, self.func, args, kwargs, name)

    def is_sound_on_cuda(self, args: Args, kwargs: Kwargs, floats: Floats) -> bool:
        """Tell whether a call has half CUDA tensors, and their stock kernel rounds once."""
        if not (self.suits_cuda and is_eager_cuda_half(floats[0])):
            return False
        return self.name in Trait.ROUNDS_ONCE_ON_CUDA and self.suits_cuda(
            self, args, kwargs, floats
        )

    def kind_of(self, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
        """Return the kind of one call. It is never `COPY`."""
        if self.kind is Kind.COPY and not wants_gradient(floats):
            return Kind.STOCK
        if self.is_sound_on_cuda(args, kwargs, floats):
            return Kind.STOCK
        kind = self.kind_for(self, args, kwargs, floats) if self.kind_for else self.kind
        return Kind.SUM if kind is Kind.COPY else kind


# By an op's name, or by one of its functions.
_PARTS: dict[Any, dict[str, Callable[..., Any]]] = defaultdict(dict)


def provides(part: str, *ops: Any) -> Callable[[Function], Function]:
    """Make a function one part of some ops: each is a function, or names with spaces between."""
    assert part in Op.__slots__, part

    def register(function: Function) -> Function:
        for key in (key for op in ops for key in (op.split() if isinstance(op, str) else [op])):
            assert part not in _PARTS[key], f"{key} already has its {part}"
            _PARTS[key][part] = function
        return function

    return register


def implements(*funcs: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make a function the kernel of these functions, whose signature it has."""
    return provides("kernel", *funcs)


@functools.lru_cache(maxsize=8192)
def describe(func: Callable[..., Any], is_narrow: bool = False) -> Op:
    """Look a function up in the op table. One that is not PyTorch's own is left untouched."""
    spelling = getattr(func, "__name__", "")
    if isinstance(func, torch_dispatch.OPERATOR_TYPES):
        namespace, _, spelling = torch_dispatch.operator_name(func).partition("::")
        if namespace != "aten":
            spelling = f"{namespace}::{spelling}"
            if "::" in canonical(spelling):  # It is not a known stand-in for an op of PyTorch's.
                return Op(func, spelling, "follow", Kind.UNTOUCHED)
    name = canonical(spelling)
    home = getattr(func, "__module__", None) or "torch"
    is_ours = home.partition(".")[0] in ("torch", "halfwise")
    if name not in catalogue() or not is_ours or home.startswith(_NOT_OPS):
        return Op(func, "", "follow", Kind.UNTOUCHED, **_PARTS.get(func, {}))  # type: ignore[arg-type]
    parts: dict[str, Any] = _PARTS.get(name, {}) | _PARTS.get(func, {})
    entry = default_entry(name)
    if is_narrow:
        parts.pop("needs_float32", None)
    in_place = is_in_place(spelling)
    rule = entry.narrow_rule if is_narrow or in_place else entry.rule
    return Op(func, name, rule, entry.kind, in_place, is_narrow, **parts)
