"""Applies a policy to running code."""

from halfwise.runtime._adapters import ADAPTERS, Adapter, ModuleForward
from halfwise.runtime._attach import NARROWED, attach, detach, detached, dropping_logits
from halfwise.runtime._autocast import autocast
from halfwise.runtime._cast import Cast
from halfwise.runtime._compiler import compiler
from halfwise.runtime._copies import drop_kept_copy, keep, kept_copy, note_in_graph
from halfwise.runtime._cublas import float32_sums_in_backward
from halfwise.runtime._encoders import zeros_at_padding
from halfwise.runtime._forward import Ending, Forward, HookedCall, ModelRules, forward_of, stand_ins
from halfwise.runtime._generate import Generate
from halfwise.runtime._gradient_hooks import running, running_backward, unscale_for_hooks
from halfwise.runtime._handle import Handle
from halfwise.runtime._large_weights import too_large
from halfwise.runtime._mode import (
    current_scope,
    entered,
    in_current_scope,
    outside_policy,
    watching_ops,
)
from halfwise.runtime._observer import running_op
from halfwise.runtime._output_layers import output_paths
from halfwise.runtime._peft import adapter_weights
from halfwise.runtime._readers import Readers, is_refined, refine_backward
from halfwise.runtime._scope import Rules, Scope

__all__ = [
    "ADAPTERS", "NARROWED", "Adapter", "Cast", "Ending", "Forward", "Generate", "Handle",
    "HookedCall", "ModelRules", "ModuleForward", "Readers", "Rules", "Scope", "adapter_weights",
    "attach", "autocast", "compiler", "current_scope", "detach", "detached", "drop_kept_copy",
    "dropping_logits", "entered", "float32_sums_in_backward", "forward_of", "in_current_scope",
    "is_refined", "keep", "kept_copy", "note_in_graph", "output_paths", "outside_policy",
    "refine_backward", "running", "running_backward", "running_op", "stand_ins", "too_large",
    "unscale_for_hooks", "watching_ops", "zeros_at_padding",
]  # fmt: skip
