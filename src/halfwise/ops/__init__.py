"""Runs an op under a rule, with float32 sums, and holds the kernels' derivatives.

Each family's file says what is special to its ops. Importing it registers that.
"""

import importlib
import pkgutil

from halfwise.ops._activations import refine_activations
from halfwise.ops._compute import warn_native
from halfwise.ops._deferred_logits import Deferred, circumstances, defer, real, through
from halfwise.ops._eight_bit import eight_bit_layer, suits_eight_bits, warn_if_emulated
from halfwise.ops._elementwise import chance_for
from halfwise.ops._floats import (
    FLOATS,
    HALVES,
    finite_mask,
    float_tensors,
    half_type,
    map_call,
    widest,
)
from halfwise.ops._gated import forget_source
from halfwise.ops._gather import as_index, take as take_along
from halfwise.ops._handlers import General, Handler, Settings
from halfwise.ops._head_steps import Logits, follow, other_arguments
from halfwise.ops._huge_pages import LARGE, cast_gradient, converted
from halfwise.ops._linear_loss import Head
from halfwise.ops._linear_loss_rules import follows_defaults, linear_cross_entropy, linear_log_probs
from halfwise.ops._op import Op, describe
from halfwise.ops._product_rules import is_outer_product
from halfwise.ops._products import cpu_multiplies, linear as half_linear
from halfwise.ops._shortcuts import handler_for
from halfwise.ops._tempered import (
    beyond as beyond_length,
    log_softmax as tempered_log_softmax,
    softmax as tempered_softmax,
)
from halfwise.ops._wide import factors, wide_linear

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = [
    "FLOATS", "HALVES", "LARGE", "Deferred", "General", "Handler", "Head", "Logits", "Op",
    "Settings", "as_index", "beyond_length", "cast_gradient", "chance_for", "circumstances",
    "converted", "cpu_multiplies", "defer", "describe", "eight_bit_layer", "factors", "finite_mask",
    "float_tensors", "follow", "follows_defaults", "forget_source", "half_linear", "half_type",
    "handler_for", "is_outer_product", "linear_cross_entropy", "linear_log_probs", "map_call",
    "other_arguments", "real", "refine_activations", "suits_eight_bits", "take_along",
    "tempered_log_softmax", "tempered_softmax", "through", "warn_if_emulated", "warn_native",
    "wide_linear", "widest",
]  # fmt: skip
