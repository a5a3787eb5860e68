"""Quantisers. They sum nothing, and many of their kernels take no type but float32."""

from typing import Any

from halfwise.ops._op import Floats, Op, provides
from halfwise.policy import Args, Kind, Kwargs

_OPS = """
    fake_quantize_per_tensor_affine fake_quantize_per_channel_affine
    fake_quantize_learnable_per_tensor_affine fake_quantize_learnable_per_channel_affine
    fused_moving_avg_obs_fake_quant quantize_per_tensor quantize_per_tensor_dynamic
    quantize_per_channel
"""


@provides("kind_for", _OPS)
def _kind(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
    return Kind.FLOAT32_ONLY


@provides("written", "fused_moving_avg_obs_fake_quant")
def _statistics(op: Op, args: Args, kwargs: Kwargs) -> list[Any]:
    names = "running_min", "running_max", "scale", "zero_point"
    return [op.argument(args, kwargs, name) for name in names]
