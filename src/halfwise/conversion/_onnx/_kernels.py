"""Which ops each runtime has a half kernel for.

An op that is listed has one in every opset where the standard allows the type, except as `opsets`
says. An op that is not listed stays in float32, so a new one is safe.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir

_FLOAT16, _BFLOAT16 = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_ALL_OPSETS = range(1 << 63)


class Kernels(NamedTuple):
    """One runtime's table."""

    name: str
    newest_opset: int
    both: Collection[str]  # in float16 and bfloat16
    float16: Collection[str]  # in float16 alone
    opsets: Mapping[tuple[str, ir.DataType], range] = {}
    lost_in_22: Collection[str] = ()  # From opset 22 these have no kernel of any type.
    neither: Collection[str] | None = None  # the other ops that it runs, if it refuses the rest

    def lack(self, op_type: str, opset: int, half: ir.DataType) -> str | None:
        """Say why an op cannot be half, if it cannot."""
        why = f"{self.name} has no {half.name.lower()} kernel for the op"
        if op_type not in self.both and (half != _FLOAT16 or op_type not in self.float16):
            return why
        is_served = opset in self.opsets.get((op_type, half), _ALL_OPSETS)
        return None if is_served else f"{why} in opset {opset}"

    def refuses(self, op_type: str) -> bool:
        """Tell whether it refuses a model that has this op, whatever its type."""
        if self.neither is None or op_type.startswith("trt::"):  # TensorRT's own domain
            return False
        return not any(op_type in ops for ops in (self.both, self.float16, self.neither))


def _ops(text: str) -> frozenset[str]:
    return frozenset(text.split())


# From the registry of onnxruntime-gpu 1.32.0, which its docs/OperatorKernels.md is printed from.
# `test_the_table_is_the_cuda_providers` compares the two wherever that provider loads.
_ONNXRUNTIME = Kernels(
    "ONNX Runtime 1.32's CUDA provider",
    newest_opset=28,
    both=_ops("""
        Abs Add Attention AveragePool Cast Compress Concat ConstantOfShape Conv Cos DeformConv Div
        Dropout Erf Exp Expand Flatten Gather GatherElements GatherND Gelu Gemm HardSigmoid
        HardSwish Identity If IsInf IsNaN LayerNormalization Loop LpNormalization MatMul Max Min Mod
        Mul Neg Pad Pow RMSNormalization RandomNormal RandomNormalLike RandomUniform
        RandomUniformLike ReduceMean ReduceSum Relu Reshape ReverseSequence RoiAlign RotaryEmbedding
        Scan ScatterElements ScatterND Shape Sigmoid Sign Sin Size Slice Softmax Softplus Softsign
        Split Sqrt Squeeze Sub Sum Tanh TensorScatter Tile TopK Transpose Trilu Unsqueeze Where
    """),
    # ArgMax, ArgMin and OneHot have bfloat16 kernels for only some forms, and the CPU has none.
    float16=_ops("""
        ArgMax ArgMin BatchNormalization Ceil Clip ConcatFromSequence ConvTranspose CumSum
        DepthToSpace DequantizeLinear Einsum Elu Equal Floor GRU GlobalAveragePool GlobalMaxPool
        Greater GreaterOrEqual InstanceNormalization LRN LSTM LeakyRelu Less LessOrEqual Log
        LogSoftmax MaxPool NonZero OneHot PRelu QuantizeLinear RNN Reciprocal ReduceL1 ReduceL2
        ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin ReduceProd ReduceSumSquare Resize Round
        Scatter Selu SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength Shrink SpaceToDepth ThresholdedRelu Upsample
    """),
    opsets={
        ("OneHot", _FLOAT16): _ALL_OPSETS[11:],
        ("Clip", _FLOAT16): _ALL_OPSETS[12:],
        ("Sign", _FLOAT16): _ALL_OPSETS[13:],
        ("RoiAlign", _FLOAT16): _ALL_OPSETS[16:],
        ("Dropout", _BFLOAT16): range(22),
        ("Attention", _BFLOAT16): range(25),
    },
    lost_in_22=_ops("Elu EyeLike InstanceNormalization MaxPool Selu ThresholdedRelu"),
)

# From docs/operators.md of onnx-tensorrt, the parser that TensorRT 10.15 ships.
_TENSORRT = Kernels(
    "TensorRT 10.15",
    newest_opset=24,
    both=_ops("""
        Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
        BatchNormalization Cast CastLike Ceil Celu Clip Concat Constant ConstantOfShape Conv
        ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout Einsum Elu Equal Erf Exp Expand
        EyeLike Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
        GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GroupNormalization HardSigmoid HardSwish
        Hardmax Identity If InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu
        Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul Max MaxPool Mean
        MeanVarianceNormalization Min Mod Mul Neg OneHot PRelu Pad Pow QuantizeLinear
        RMSNormalization RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range
        Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
        ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence RotaryEmbedding
        Round Scan Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size
        Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh
        TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where
    """),
    float16=_ops("""
        BlackmanWindow DeformConv GridSample HammingWindow HannWindow Mish NonMaxSuppression NonZero
        RoiAlign
    """),
    neither=_ops("And DequantizeLinear Not Or STFT Xor"),
)

KERNELS = {"onnxruntime": _ONNXRUNTIME, "tensorrt": _TENSORRT, "any": None}
