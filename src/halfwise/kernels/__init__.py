"""The kernels: plain tensors in and out, no autograd. Private to halfwise.

Each folder is a family, and callers import from it. Its `__init__.py` checks the arguments, then
runs C++ on ordinary CPU tensors, the Triton code in `gpu.py` on CUDA ones, and the PyTorch code in
`reference.py` on everything else. Neither of those makes the host wait for a device, and a
reference uses no op that `torch.autocast` would narrow. The names here are shared by all families.
"""

from halfwise.kernels._dispatch import (
    active,
    are_forced,
    binary,
    instruction_sets,
    is_tiny,
    load_error,
    native_calls,
    use,
)
from halfwise.kernels._graph_ops import graph_op
from halfwise.kernels._memory import empty, new_like
from halfwise.kernels._observe import observers
from halfwise.kernels._survey import Memo, routine_kernels, survey
from halfwise.kernels._tensors import are_plain, readable
from halfwise.kernels._triton import describe as describe_gpu

__all__ = [
    "Memo", "active", "are_forced", "are_plain", "binary", "describe_gpu", "empty", "graph_op",
    "instruction_sets", "is_tiny", "load_error", "native_calls", "new_like", "observers",
    "readable", "routine_kernels", "survey", "use",
]  # fmt: skip
