"""Starting ranks, and reductions that send half and add in float32."""

from halfwise.distributed._hook import Reducer, reduce_hook
from halfwise.distributed._launch import init
from halfwise.distributed._reduce import all_reduce

__all__ = ["Reducer", "all_reduce", "init", "reduce_hook"]
