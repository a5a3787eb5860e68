"""What the audit needs to know about an ATen op, and about one call of it."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfwise import _torch
from halfwise._core import tensors_in
from halfwise.policy._names import canonical, op_set
from halfwise.policy._table import Kind, default_entry

CASTS = op_set("to copy")
ADDS = op_set("add sub addcdiv addcmul lerp fused_adam fused_adamw fused_sgd fused_adagrad")
ACCUMULATES = op_set("""
    embedding_dense_backward embedding_backward embedding_bag_backward embedding_bag_dense_backward
    index_put index_put_impl index_add scatter_add scatter_reduce put unsafe_index_put
""")
CLAMPS = op_set("clamp clamp_min clamp_max maximum minimum hardtanh")
WAVES = op_set("sin cos polar")
TOTALS = op_set("sum nansum mean cumsum nll_loss nll_loss2d prod")
COMPARES = op_set("gt ge lt le")
CHOOSES = op_set("argmax argmin topk sort to")
_PRODUCTS = op_set("convolution_backward addmm_activation mkldnn_rnn_layer")
_MOVES = op_set("""
    cat stack where clone full full_like new_full scalar_tensor lift_fresh_copy tril triu flip roll
    constant_pad_nd slice_backward select_backward neg abs
""")
# They read no numbers from their tensors.
_CREATES = ("empty", "new_", "zeros", "ones", "full", "rand", "resize", "set", "sym_", "is_")
_OVERWRITES = op_set("copy fill zero normal uniform bernoulli random exponential")
# Their saved state holds half values in bytes, which a wider run would misread.
_OPAQUE = ("rnn", "cudnn", "miopen", "efficient_attention", "assert")


class Op(NamedTuple):
    name: str  # canonical, and without `foreach_`
    is_view: bool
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
    schema = _torch.schema(func)
    library, _, spelling = schema.name.partition("::")
    name = canonical(spelling.removeprefix("_foreach")).replace("to_copy", "to")
    entry, is_aten = default_entry(name), library == "aten"
    written = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    # These two may copy, though their schemas say that they alias.
    may_copy = name in ("to", "contiguous", "reshape", "flatten", "type_as", "dropout")
    creates = name.startswith(_CREATES) or name.endswith("_like")
    is_move = entry.kind in (Kind.UNTOUCHED, Kind.MOVE, Kind.COPY) or name in _MOVES
    return Op(
        name if is_aten else schema.name,
        is_view=(func.is_view and not may_copy) or name == "unsafe_view",
        is_blank="empty" in name or name.startswith(("resize", "set")) or library == "profiler",
        reads_first=not (creates or name in _OVERWRITES),
        moves=is_move and name not in ACCUMULATES and "batch_norm" not in name,
        is_product=entry.kind is Kind.PRODUCT or name in _PRODUCTS or "attention" in name,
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
        and not (value.is_nested or value.is_meta or _torch.is_zero_tensor(value))
        and value.numel() > 0
    )


class Call:
    """One call of an op."""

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
