"""One name for each op, however it is spelled."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

_PREFIX = re.compile(r"^(torch\.)?(ops\.aten\.|aten(::|\.)|nn\.functional\.|f\.|tensor\.)?")
_SUBPACKAGES = {"linalg_": torch.linalg, "fft_": torch.fft, "special_": torch.special}

# The name that we use, then the others.
_SPELLINGS = """
    abs absolute | acos arccos | acosh arccosh | asin arcsin | asinh arcsinh | atan arctan
    atan2 arctan2 | atanh arctanh | cat concat concatenate | clamp clip | neg negative
    add radd | sub subtract rsub | mul multiply rmul | pow rpow | trunc fix
    div divide true_divide truediv rdiv rtruediv | floor_divide floordiv rfloordiv
    remainder mod rmod | ge greater_equal | gt greater | le less_equal | lt less | ne not_equal
    matmul rmatmul linalg_matmul | outer ger | vstack row_stack | sigmoid expit | digamma psi
    lgamma gammaln | igamma gammainc | igammac gammaincc | mvlgamma multigammaln
    logsigmoid log_sigmoid | grid_sample grid_sampler | cross_entropy cross_entropy_loss
    unfold im2col unfold_copy | fold col2im | cross linalg_cross
    linalg_det det | linalg_slogdet slogdet | linalg_inv inverse | linalg_pinv pinverse
    linalg_cholesky cholesky | linalg_qr qr | linalg_svd svd | linalg_matrix_exp matrix_exp
    linalg_matrix_power matrix_power | linalg_householder_product orgqr | diagonal linalg_diagonal
    layer_norm native_layer_norm | group_norm native_group_norm | batch_norm native_batch_norm
    batch_norm native_batch_norm_legit native_batch_norm_legit_no_training
    batch_norm batch_norm_with_update batch_norm_no_update
    norm linalg_norm linalg_vector_norm native_norm
    interpolate upsample | nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward
    getitem index unsafe_index | softmax safe_softmax | weight_norm weight_norm_interface
    cdist cdist_forward euclidean_dist | pdist pdist_forward | rms_norm fused_rms_norm
    fused_moving_avg_obs_fake_quant fused_moving_avg_obs_fq_helper
    grouped_mm transformers::grouped_mm_fallback
"""
_ALIASES = {
    other: name
    for group in re.split(r"[|\n]", _SPELLINGS.strip())
    for name, *others in [group.split()]
    for other in others
}
# Ops whose functions have private names.
_UNLISTED = """
    linear_cross_entropy linear_log_probs
    getitem setitem weight_norm sparse_mm sparse_addmm sparse_sampled_addmm sparse_sum
    sparse_softmax sparse_log_softmax masked_softmax softmax_backward_data
    log_softmax_backward_data chunk_cat unsafe_masked_index unsafe_masked_index_put_accumulate
    standard_gamma sample_dirichlet dirichlet_grad pad_sequence pad_packed_sequence
    scaled_dot_product_flash_attention scaled_dot_product_flash_attention_for_cpu
    scaled_dot_product_cudnn_attention scaled_dot_product_efficient_attention
    scaled_dot_product_attention_math
    fake_quantize_learnable_per_tensor_affine fake_quantize_learnable_per_channel_affine
"""
# ATen has an op for each mode and rank of these.
_FAMILIES = {
    "pad": re.compile(r"(reflection|replication)_pad\dd|pad_circular"),
    "interpolate": re.compile(r"upsample_(?!.*backward).*"),
}
_IN_PLACE_OPERATORS = {
    f"__i{name}__": name
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
}


def canonical(spelling: str) -> str:
    """Return the op's name: `F.softmax`, `Tensor.add_` and `__rpow__` give softmax, add, pow."""
    name = _PREFIX.sub("", spelling.strip().lower())
    name = re.sub(r"^(linalg|fft|special)\.", r"\1_", name).removeprefix("special_")
    name = _IN_PLACE_OPERATORS.get(name, name).strip("_").removesuffix("_with_indices")
    family = next((op for op, members in _FAMILIES.items() if members.fullmatch(name)), name)
    return _ALIASES.get(name, family)


@functools.cache
def kernel_name(spelling: str) -> str:
    """Return the canonical name of an op that the dispatcher runs. `_foreach_add_` gives add."""
    return canonical(spelling.removeprefix("_foreach")).replace("to_copy", "to")


def op_set(names: str) -> frozenset[str]:
    """Return the ops in a list of canonical names with spaces between."""
    return frozenset(names.split())


def is_in_place(spelling: str) -> bool:
    """Tell whether a function of this name writes to its first argument."""
    if spelling.endswith("__"):
        return spelling == "__setitem__" or spelling in _IN_PLACE_OPERATORS
    return spelling.endswith("_")


@functools.cache
def catalogue() -> dict[str, list[Callable[..., Any]]]:
    """Return the name of every public op, with the functions that spell it."""
    places = [("", torch), ("", torch.Tensor), ("", torch.nn.functional), *_SUBPACKAGES.items()]
    ops: dict[str, list[Callable[..., Any]]] = {name: [] for name in _UNLISTED.split()}
    for prefix, place in places:
        # `vars`, because looking up some names in `torch` imports whole packages.
        spaces = place.__mro__ if isinstance(place, type) else [place]
        for name, value in (item for space in spaces for item in list(vars(space).items())):
            if name[0].islower() and callable(value) and not isinstance(value, type):
                ops.setdefault(canonical(prefix + name), []).append(value)
    return ops
