"""What the planner needs to know about an op beyond its rule, by canonical name."""

import functools
import math
import re

from halfwise.conversion._graph import BOUNDARY, Node, Role
from halfwise.policy._names import op_set
from halfwise.policy._table import Kind, default_entry

ROUNDS = op_set("ceil floor round trunc frac floor_divide remainder fmod")
CHOOSES = op_set("""
    argmax argmin argsort sort topk kthvalue sign signbit heaviside eq ne lt le gt ge equal
    isclose allclose searchsorted bucketize unique unique2 unique_consecutive unique_dim
""")
# Their results have a size, or a place, that depends on the numbers that they read.
SHAPES = op_set("arange linspace nonzero argwhere")
WAVES = op_set("sin cos tan")
SUMS = op_set("sum nansum mean nanmean cumsum avg_pool1d avg_pool2d adaptive_avg_pool2d")
# Moderate inputs can give results outside a half type's range.
GROWS = op_set("""
    exp exp2 expm1 pow square reciprocal rsqrt sinh cosh prod cumprod sum nansum cumsum var norm
    var_mean dot vdot linalg_vecdot linalg_det ldexp
""")
# Their results are moderate whatever they read.
BOUNDED = op_set("""
    softmax softmin sigmoid hardsigmoid tanh hardtanh softsign erf sin cos atan sign normalize
    log log2 log10 log1p exp batch_norm instance_norm layer_norm group_norm rms_norm
""")
# A large constant in these is a limit, and does not reach the result.
LIMITS = op_set("clamp clamp_min clamp_max hardtanh maximum minimum")
# The stock half kernels of these may sum or square in half.
UNSAFE = op_set("""
    index_add index_reduce scatter_add scatter_reduce segment_reduce fold embedding_bag normalize
    local_response_norm lp_pool1d lp_pool2d weight_norm sum_to_size cumprod addbmm bilinear conv_tbc
""")
RECURRENT = op_set("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
ATTENTION = "scaled_dot_product_attention"

_MOVES = op_set(f"""
    {BOUNDARY} cat stack where flip roll tril triu neg abs slice alias lift_fresh_copy dropout full
    full_like new_full scalar_tensor pixel_shuffle pixel_unshuffle constant_pad_nd unsafe_view
""")


@functools.cache
def is_product(op: str) -> bool:
    return default_entry(op).kind is Kind.PRODUCT


@functools.cache
def moves(op: str) -> bool:
    """Tell whether an op only passes on numbers that it is given."""
    return op in _MOVES or default_entry(op).kind in (Kind.UNTOUCHED, Kind.MOVE, Kind.COPY)


def sums_nothing(equation: str) -> bool:
    """Tell whether an einsum of several operands is an outer or an elementwise product."""
    operands, arrow, result = equation.partition("->")
    letters = re.findall("[A-Za-z]", operands)
    return set(letters) <= set(result) if arrow else len(letters) == len(set(letters))


def work(node: Node) -> float:
    """Return about how many multiplications a matrix product makes, and 0 for any other node."""
    factors = [port.value for port in node.ports if port.role in (Role.FACTOR, Role.TIED)]
    if not is_product(node.op) or len(factors) < 2 or not node.outputs:
        return 0.0
    a, b, out = factors[0], factors[1], node.outputs[0]
    if node.op in RECURRENT:
        steps = a.size / max(a.shape[-1], 1) if a.shape else a.size
        return steps * sum(v.size for v in factors[1:] if not v.writer or v.writer.is_real)
    if node.op == ATTENTION:
        return 2.0 * a.size * (b.shape[-2] if b.shape and len(b.shape) > 1 else 1)
    if node.op.startswith("conv") and b.shape:
        return (a if "transpose" in node.op else out).size * b.size / max(b.shape[0], 1)
    if node.op in ("einsum", "tensordot", "bilinear") or not out.shape or len(out.shape) < 2:
        return max(math.sqrt(a.size * b.size * out.size), a.size, b.size)
    return max(a.size * out.shape[-1], b.size * out.shape[-2])
