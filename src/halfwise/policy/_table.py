"""The default rule of every op, and how its sums are kept in float32. A new rule is one word here.

An op that is not listed follows its inputs on the stock kernel.
"""

import enum
import functools
from fnmatch import fnmatchcase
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
    COMPOSITE = enum.auto()  # written in Python from other ops, which get their own rules


class Entry(NamedTuple):
    rule: str
    kind: Kind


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
    ("follow", Kind.COMPOSITE, "multi_head_attention_forward linear_cross_entropy"),
    ("half", Kind.PRODUCT, """
        linear bilinear matmul mm bmm mv addmm addmv addbmm baddbmm einsum tensordot inner
        chain_matmul linalg_multi_dot conv[123]d conv_transpose[123]d convolution conv_tbc
        scaled_dot_product_attention lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_*_cell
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
        unsafe_masked_* cross tanhshrink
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


@functools.cache
def default_entry(op: str) -> Entry:
    """Return the built-in entry for an op, given by its canonical name."""
    for rule, kind, patterns in _LINES:
        if any(fnmatchcase(op, pattern) for pattern in patterns.split()):
            return Entry(rule, kind)
    return Entry("follow", Kind.STOCK)
