"""One record for each op: its default rule, how its sums are kept in float32, and its traits.

The lists hold canonical names and globs. An op on none follows its inputs on the stock kernel.
"""

import enum
import fnmatch
import functools
import re
from typing import NamedTuple


class Kind(enum.Enum):
    """What an op needs when its inputs are half."""

    UNTOUCHED = enum.auto()  # views, explicit casts and queries: no rule applies
    STOCK = enum.auto()  # the stock kernel rounds once
    PROMOTING = enum.auto()  # the same, and it takes mixed types as they are
    MOVE = enum.auto()  # copies values into its first argument, and computes nothing
    COPY = enum.auto()  # picks values, which is exact, but its gradient sums in half
    PRODUCT = enum.auto()  # sums in float32 already, but is slow without hardware for the type
    SUM = enum.auto()  # the stock kernel, or a derivative of it, sums or rounds in half
    NORM = enum.auto()  # a SUM whose result has the type of its input, not of its parameters
    UNSOUND = enum.auto()  # the half kernel is missing or unsafe: never run it
    FLOAT32_ONLY = enum.auto()  # of one call: it sums nothing, and has no kernel for another type
    COMPOSITE = enum.auto()  # written in Python from other ops, which get their own rules


@enum.unique
class Trait(enum.Enum):
    """What an op does to numbers, with the ops that do it. Ask with `op in Trait.SUMS`."""

    # These only pass on numbers, as the kinds UNTOUCHED, MOVE and COPY do.
    MOVES = """cat stack where flip roll tril triu neg abs slice alias lift_fresh_copy unsafe_view
        full full_like new_full scalar_tensor pixel_*shuffle constant_pad_nd slice_backward
        select_backward"""
    CASTS = "to copy"
    COPIES = "to clone alias detach lift_fresh_copy expand expand_as unsqueeze"
    FILLS = "scalar_tensor full full_like new_full zeros zeros_like new_zeros ones* new_ones"
    LOOKS_UP = "embedding embedding_bag index_select getitem gather take"
    # These read no numbers from their first argument.
    CREATES = "empty* new_* zeros* ones* full* rand* resize* set set_* sym_* is_* *_like"
    DRAWS = """bernoulli cauchy exponential geometric log_normal multinomial normal poisson rand
        rand_like randint* randn* random randperm uniform"""

    ARITHMETIC = "add sub mul div"
    ADDS = "add sub addcdiv addcmul lerp fused_adam fused_adamw fused_sgd fused_adagrad"
    SUMS = "sum nansum mean nanmean cumsum avg_pool?d adaptive_avg_pool?d"
    TOTALS = SUMS + " nll_loss prod"  # A loss ends in one of these.
    # These add many values into one element, and may round after each.
    SCATTERS = """index_add index_reduce scatter_add scatter_reduce segment_reduce put index_put
        index_put_impl unsafe_index_put embedding_*backward"""
    # The stock half kernels of these may sum or square in half too.
    SUMS_IN_HALF = """fold embedding_bag normalize local_response_norm lp_pool[12]d weight_norm
        sum_to_size cumprod addbmm bilinear conv_tbc"""
    # Unlike the CPU's, the CUDA kernels of these sum half values in float32. The first group
    # gives a float32 result. `ops/_cuda_sums.py` says for which calls each holds.
    WIDENS_ON_CUDA = "sum mean norm"
    ROUNDS_ONCE_ON_CUDA = """embedding embedding_bag interpolate adaptive_avg_pool?d max_pool1d
        max_pool2d"""
    # The dispatcher runs these for the ops of the kind PRODUCT.
    PRODUCT_KERNELS = "convolution_backward addmm_activation mkldnn_rnn_layer *attention*"
    ATTENTION = "scaled_dot_product_attention"
    BIAS_FIRST = "addmm addmv addbmm baddbmm"
    RECURRENT = "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_*_cell"
    # ATen can work these out from their operands alone, one element at a time.
    POINTWISE = """add sub mul div neg abs square sqrt rsqrt reciprocal pow exp expm1 log log1p log2
        log10 sin tanh atan sigmoid erf softplus relu leaky_relu elu gelu silu clamp clamp_min
        clamp_max maximum minimum"""

    # Moderate inputs can give results outside a half type's range.
    GROWS = """exp exp2 expm1 pow square reciprocal rsqrt sinh cosh prod cumprod sum nansum cumsum
        var norm var_mean dot vdot linalg_vecdot linalg_det ldexp"""
    # Their results are moderate whatever they read.
    BOUNDED = """softmax softmin sigmoid hardsigmoid tanh hardtanh softsign erf sin cos atan sign
        normalize log log2 log10 log1p exp batch_norm instance_norm layer_norm group_norm
        rms_norm"""
    POSITIVE = "abs square sqrt exp sigmoid softmax softplus norm var std"
    NEARS_ONE = "sigmoid tanh softmax clamp clamp_max erf cos"
    KEEPS_ZEROS = "sqrt mul div add mean sum pow clamp_min clamp"
    CLAMPS = "clamp clamp_min clamp_max hardtanh maximum minimum"
    RECTIFIES = "relu relu6 hardsigmoid softshrink"
    # These subtract, so their results may hold little but the rounding of what they read.
    CANCELS = "add sub var std var_mean std_mean batch_norm instance_norm layer_norm group_norm"
    LOGARITHMS = "log log2 log10 log1p logit atanh xlogy xlog1py binary_cross_entropy"
    READS_ANGLES = "sin cos tan polar"

    ROUNDS = "ceil floor round trunc frac floor_divide remainder fmod"
    COMPARES = "lt le gt ge"
    # The least change in an input can change their whole result.
    CHOOSES = """argmax argmin argsort sort topk kthvalue sign signbit heaviside eq ne lt le gt ge
        equal isclose allclose searchsorted bucketize unique unique2 unique_consecutive
        unique_dim"""
    SORTS = "sort topk kthvalue"  # Their values are continuous, and only their indices jump.
    JUMPS = "threshold hardshrink copysign histc histogram fake_quantize_per_*_affine"
    FINDS_ZEROS = "any all logical_not logical_and logical_or count_nonzero to"
    FINDS_NON_FINITE = "isnan isinf isfinite isposinf isneginf"
    SETS_SIZE = "arange linspace nonzero argwhere"  # The numbers read give the result's shape.

    def __contains__(self, op: str) -> bool:
        return self in default_entry(op).traits


class Entry(NamedTuple):
    rule: str
    kind: Kind
    traits: tuple[Trait, ...]
    narrow_rule: str  # for a strict policy and for conversion: see `_FINER`


# The first line that matches wins.
_LINES = [
    ("follow", Kind.SUM, "coalesce to_dense"),
    # Like a norm, a quantiser has float32 parameters and statistics beside an input of any type.
    ("follow", Kind.NORM, "fake_quantize_* fused_moving_avg_* quantize_per_*"),
    ("follow", Kind.UNTOUCHED, """
        to type type_as float half bfloat16 double cfloat cdouble chalf int long short char byte
        bool cpu cuda xpu mtia ipu pin_memory copy clone contiguous detach set as_tensor asarray
        tensor from_* to_* sparse_*_tensor sparse_mask as_subclass values indices
        view view_as view_as_real reshape reshape_as flatten unflatten ravel squeeze unsqueeze
        t transpose permute movedim moveaxis swapaxes swapdims adjoint narrow select diagonal
        expand expand_as broadcast_to broadcast_tensors atleast_* as_strided real imag conj
        split split_with_sizes chunk unbind *split unsafe_chunk unsafe_split_*
        resize resize_as empty* zeros* ones* rand rand_like randn* randint* new new_empty*
        new_zeros new_ones new_tensor zero uniform random size dim ndimension numel nelement
        stride storage* untyped_storage data_ptr element_size get_device item tolist numpy is_*
        result_type requires_grad retain_grad register_* record_stream share_memory module_load
        apply map map2 backward quantized_* dequantize fbgemm_* scaled_mm scaled_grouped_mm
        batch_norm_*
    """),
    ("follow", Kind.COMPOSITE, "multi_head_attention_forward"),
    ("follow", Kind.COMPOSITE, "linear_cross_entropy linear_log_probs"),
    ("half", Kind.PRODUCT, """
        linear bilinear matmul mm bmm mv addmm addmv addbmm baddbmm einsum tensordot inner
        chain_matmul linalg_multi_dot conv[123]d conv_transpose[123]d convolution conv_tbc
        scaled_dot_product_attention lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_*_cell
        grouped_mm
    """),
    # These two have only half kernels. The other private attention ops follow their inputs, since
    # their callers pass the same inputs to a backward op. None may have its logsumexp rounded.
    ("half", Kind.STOCK, "scaled_dot_product_flash_attention scaled_dot_product_cudnn_attention"),
    ("float32", Kind.UNSOUND, "ctc_loss multi_margin_loss multilabel_margin_loss"),
    ("float32", Kind.SUM, """
        sum nansum mean nanmean prod cumsum cumprod logsumexp logcumsumexp var std var_mean
        std_mean norm frobenius_norm dist dot vdot linalg_vecdot trace trapz trapezoid
        cumulative_trapezoid cov corrcoef renorm cosine_similarity pairwise_distance
        norm_except_dim *_loss cross_entropy binary_cross_entropy* kl_div
    """),
    ("float32", Kind.STOCK, """
        exp exp2 expm1 log log2 log10 log1p logit pow square reciprocal rsqrt sinh cosh tan
        acos asin erfinv softplus xlogy xlog1py ldexp logaddexp logaddexp2
    """),
    ("float32", Kind.UNSOUND, """
        linalg_* fft_* stft istft cdist pdist cholesky_* lu lu_* geqrf ormqr logdet
        triangular_solve nuclear_norm svd_lowrank pca_lowrank lobpcg quantile nanquantile
        histc histogram* bincount complex polar view_as_complex vander affine_grid*
        sparse_*mm sparse_sum smm hspmm sspaddmm i[01] i[01]e zeta erfcx ndtr ndtri log_ndtr
        airy_ai *bessel_* *_polynomial_* binomial multinomial poisson standard_gamma *dirichlet*
    """),
    ("follow", Kind.UNSOUND, "grid_sample grid_sampler_* avg_pool3d lp_pool3d rrelu"),
    ("follow", Kind.NORM, "batch_norm instance_norm layer_norm group_norm rms_norm"),
    ("follow", Kind.SUM, """
        *softmax *softmax_backward_data softmin normalize weight_norm local_response_norm
        embedding_bag index_add index_reduce scatter_add scatter_reduce segment_reduce fold
        avg_pool?d adaptive_avg_pool?d lp_pool?d interpolate sum_to_size diff gradient
        unsafe_masked_* cross tanhshrink addcdiv atanh polygamma
    """),
    ("follow", Kind.COPY, """
        embedding take getitem index_select gather take_along_dim repeat repeat_interleave tile
        unfold pad *max_pool?d amax amin aminmax max min median nanmedian cummax cummin
        combinations
    """),
    ("follow", Kind.MOVE, """
        setitem index_put index_copy index_fill put scatter masked_scatter masked_fill fill
        *_scatter
    """),
    ("follow", Kind.PROMOTING, "add sub mul div eq ne lt le gt ge"),
]  # fmt: skip

# These rules replace those above. A strict policy does without them, since a float32 result would
# make it raise where that next meets a half tensor. So does conversion, which measures the error.
_FINER = [
    # CUDA's autocast gives float32 for these.
    ("float32", "*softmax softmin normalize lp_pool?d interpolate sum_to_size"),
    ("follow", "bilinear tensordot inner"),
    # Half rounds these to their limit so soon that a logarithm such as log(1 - p) is infinite.
    ("float32", "sigmoid tanh erf erfc softsign"),
]


@functools.cache
def default_entry(op: str) -> Entry:
    """Return the built-in entry for an op, given by its canonical name."""
    lines = (line[:2] for line in _LINES if _matcher(line[2]).match(op))
    rule, kind = next(lines, ("follow", Kind.STOCK))
    is_move = kind in (Kind.UNTOUCHED, Kind.MOVE, Kind.COPY) and "batch_norm" not in op
    traits = (t for t in Trait if _matcher(t.value).match(op) or (is_move and t is Trait.MOVES))
    finer = next((finer for finer, globs in _FINER if _matcher(globs).match(op)), rule)
    return Entry(finer, kind, tuple(traits), rule)


@functools.cache
def _matcher(globs: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs.split())))
