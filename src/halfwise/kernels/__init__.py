"""The kernels: plain tensors in and out, no autograd. Private to halfwise.

Each module checks its arguments, then runs C++ on ordinary CPU tensors and the PyTorch code in
`_reference` on everything else.
"""

from halfwise.kernels._attention import (
    AttentionLaunch,
    attention_backward,
    attention_fits,
    attention_forward,
)
from halfwise.kernels._cross_entropy import cross_entropy_backward, cross_entropy_forward
from halfwise.kernels._dispatch import (
    active,
    are_forced,
    instruction_sets,
    is_tiny,
    load_error,
    native_calls,
    use,
)
from halfwise.kernels._dropout import apply_mask, draw_mask
from halfwise.kernels._formats import round_stochastically
from halfwise.kernels._gelu import gelu
from halfwise.kernels._index import resolve_index
from halfwise.kernels._layout import channels_first, channels_last, layout_of
from halfwise.kernels._lstm import are_packed, lstm_backward, lstm_forward
from halfwise.kernels._max_pool import max_pool_backward, max_pool_forward, pooled_size
from halfwise.kernels._memory import empty, new_like
from halfwise.kernels._normalise import NormLaunch, norm_backward, norm_forward
from halfwise.kernels._norms import grad_norms, known_norms
from halfwise.kernels._plans import Attention, ChannelNorm, Pool, RowNorm, Steps
from halfwise.kernels._slot import Gate, Slot
from halfwise.kernels._softmax import softmax_backward, softmax_forward
from halfwise.kernels._survey import Memo, routine_kernels, survey
from halfwise.kernels._take import add_slices, route_rows, take_backward
from halfwise.kernels._tensors import are_plain, readable
from halfwise.kernels._update import Columns, UpdatePlan, adam_step, sgd_step

__all__ = [
    "Attention",
    "AttentionLaunch",
    "ChannelNorm",
    "Columns",
    "Gate",
    "Memo",
    "NormLaunch",
    "Pool",
    "RowNorm",
    "Slot",
    "Steps",
    "UpdatePlan",
    "active",
    "adam_step",
    "add_slices",
    "apply_mask",
    "are_forced",
    "are_packed",
    "are_plain",
    "attention_backward",
    "attention_fits",
    "attention_forward",
    "channels_first",
    "channels_last",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "draw_mask",
    "empty",
    "gelu",
    "grad_norms",
    "instruction_sets",
    "is_tiny",
    "known_norms",
    "layout_of",
    "load_error",
    "lstm_backward",
    "lstm_forward",
    "max_pool_backward",
    "max_pool_forward",
    "native_calls",
    "new_like",
    "norm_backward",
    "norm_forward",
    "pooled_size",
    "readable",
    "resolve_index",
    "round_stochastically",
    "route_rows",
    "routine_kernels",
    "sgd_step",
    "softmax_backward",
    "softmax_forward",
    "survey",
    "take_backward",
    "use",
]
