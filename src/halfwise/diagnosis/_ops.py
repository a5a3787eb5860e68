"""What the audit needs to know about an ATen op, and about one call of it."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfwise._compat import torch_dispatch, torch_tensors
from halfwise._core import tensors_in
from halfwise.policy import Kind, Trait, default_entry, kernel_name

# These ops save state that holds half values in bytes, which a wider run would misread.
_OPAQUE = ("rnn", "cudnn", "miopen", "efficient_attention", "assert")


class Op(NamedTuple):
    name: str  # canonical, and without `foreach_`
    is_view: bool
    is_cast: bool
    is_blank: bool  # its result is uninitialised, or not numbers at all
    reads_first: bool
    moves: bool  # it only passes on numbers that it is given
    is_product: bool
    is_wide: bool  # mixed precision runs it in float32
    can_repeat: bool
    is_random: bool
    arguments: tuple[str, ...]
    written: tuple[str, ...]  # the arguments that it changes


@functools.cache
def describe(func: Any) -> Op:
    schema = torch_dispatch.schema(func)
    library, _, spelling = schema.name.partition("::")
    name = kernel_name(spelling)
    entry, is_aten = default_entry(name), library == "aten"
    written = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    # These may copy, though their schemas say that they alias.
    may_copy = name in ("to", "contiguous", "reshape", "flatten", "type_as", "dropout")
    overwrites = name in ("copy", "fill", "zero") or (name in Trait.DRAWS and "self" in written)
    return Op(
        name if is_aten else schema.name,
        is_view=(func.is_view and not may_copy) or name == "unsafe_view",
        is_cast=is_aten and name in Trait.CASTS,
        is_blank="empty" in name or name.startswith(("resize", "set")) or library == "profiler",
        reads_first=not (overwrites or name in Trait.CREATES),
        moves=name in Trait.MOVES and name not in Trait.SCATTERS,
        is_product=entry.kind is Kind.PRODUCT or name in Trait.PRODUCT_KERNELS,
        is_wide=entry.rule == "float32",
        can_repeat=is_aten and not any(word in name for word in _OPAQUE),
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
        arguments=tuple(argument.name for argument in schema.arguments),
        written=written,
    )


def floats(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the float tensors that can be examined, from values and lists of them."""
    return filter(is_examinable, tensors_in(list(values)))


def is_examinable(value: Any) -> bool:
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta or torch_tensors.is_zero_tensor(value))
        and value.numel() > 0
    )


class OpCall:
    """One call that reached the dispatcher, with the float tensors that it reads and writes."""

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.op = op = describe(func)
        self.named = named = dict(zip(op.arguments, args, strict=False)) | kwargs
        outs = {name for name in op.written if name in kwargs}
        unread = outs if op.reads_first else {*outs, *op.arguments[:1]}
        self.inputs = list(floats(v for name, v in named.items() if name not in unread))
        self.targets = list(floats(named.get(name) for name in op.written))

    @property
    def can_repeat(self) -> bool:
        """Tell whether running it again is harmless, and draws no random numbers."""
        chances = [self.named.get(name, 0) for name in ("dropout_p", "dropout")]
        is_still = self.op.is_product and not any(chances)
        return self.op.can_repeat and (not self.op.is_random or is_still)

    def has_literal_beyond(self, limit: float) -> bool:
        """Tell whether it was given a number that is NaN, or at least this large."""
        values = self.named.values()
        return any(isinstance(v, int | float) and not abs(v) < limit for v in values)
