"""The kernels: plain tensors in and out, no autograd. Private to halfwise.

Each module checks its arguments, then runs C++ on ordinary CPU tensors and the PyTorch code in
`_reference` on everything else.
"""

from halfwise.kernels._cross_entropy import cross_entropy_backward, cross_entropy_forward
from halfwise.kernels._dispatch import active, instruction_sets, load_error, native_calls, use
from halfwise.kernels._formats import read_master, round_stochastically, split_master
from halfwise.kernels._index import resolve_index
from halfwise.kernels._memory import empty
from halfwise.kernels._normalise import norm_backward, norm_forward
from halfwise.kernels._norms import grad_norms
from halfwise.kernels._plans import ChannelNorm, RowNorm
from halfwise.kernels._slot import Gate, Slot
from halfwise.kernels._softmax import softmax_backward, softmax_forward
from halfwise.kernels._take import add_slices, take_backward
from halfwise.kernels._update import adam_step, sgd_step

__all__ = [
    "ChannelNorm",
    "Gate",
    "RowNorm",
    "Slot",
    "active",
    "adam_step",
    "add_slices",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "empty",
    "grad_norms",
    "instruction_sets",
    "load_error",
    "native_calls",
    "norm_backward",
    "norm_forward",
    "read_master",
    "resolve_index",
    "round_stochastically",
    "sgd_step",
    "softmax_backward",
    "softmax_forward",
    "split_master",
    "take_backward",
    "use",
]
