"""A policy under `torch.compile`. Dynamo records each op, and the back end traces its handler."""

from halfwise._compat.torch_dynamo import hide_wide_gradients
from halfwise.runtime._compile._blocks import enter_block, leave_block
from halfwise.runtime._compile._frame_scopes import current_trace
from halfwise.runtime._compile._logits import call_without_logits
from halfwise.runtime._compile._modules import call_module
from halfwise.runtime._compile._traced import begin, block, on_compilation, traced_op

__all__ = [
    "begin", "block", "call_module", "call_without_logits", "current_trace", "enter_block",
    "hide_wide_gradients", "leave_block", "on_compilation", "traced_op",
]  # fmt: skip
