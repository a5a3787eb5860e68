"""ONNX's ops, under the names of the PyTorch ops whose rules they share."""

import functools

PREFIX = "onnx::"

# These are called the same in PyTorch, but for letter case.
_SAME = """
    Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh Bernoulli Ceil Celu Cos Cosh CumProd
    CumSum Div Dropout Einsum Elu Erf Exp Expand Expm1 Flatten Floor GRU Gelu HardSigmoid HardSwish
    IsInf IsNaN LSTM Log Log1p LogCumSumExp MatMul Mish Mul Multinomial Neg NonZero PRelu Pad Pow
    Reciprocal Relu Reshape Round STFT Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Split
    Sqrt Squeeze Sub Tan Tanh Tile TopK Unique Unsqueeze Where
"""
# The ONNX op, the op that gives it its default rule, then others that exporters turn into it.
_OTHERS = """
    AffineGrid affine_grid | Attention scaled_dot_product_attention | AveragePool avg_pool{}d
    BatchNormalization batch_norm | Cast to | CastLike to | CausalConvWithState conv1d
    CenterCropPad pad | Clip clamp hardtanh relu6 | Col2Im fold | Compress getitem | Concat cat
    ConcatFromSequence cat stack | ConstantOfShape full | Conv conv{}d convolution
    ConvTranspose conv_transpose{}d convolution | DFT fft_fft | DeformConv convolution
    DepthToSpace pixel_shuffle | Det linalg_det | Equal eq | EyeLike eye
    Gather index_select embedding getitem | GatherElements gather | GatherND getitem | GeGLU glu
    Gemm addmm linear mm matmul | GlobalAveragePool adaptive_avg_pool{}d | GlobalLpPool norm
    GlobalMaxPool adaptive_max_pool{}d | Greater gt | GreaterOrEqual ge | GridSample grid_sample
    GroupNormalization group_norm | GroupedMatMul bmm | Hardmax argmax | Identity clone
    InstanceNormalization instance_norm | LRN local_response_norm
    LayerNormalization layer_norm | LeakyRelu leaky_relu | Less lt | LessOrEqual le
    LinearAttention scaled_dot_product_attention
    LogSoftmax log_softmax | LpNormalization normalize | LpPool norm lp_pool{}d | Max maximum
    MaxPool max_pool{}d | MaxRoiPool grid_sample | MaxUnpool max_unpool{}d | Mean add
    MeanVarianceNormalization std | Min minimum | Mod remainder fmod
    NegativeLogLikelihoodLoss nll_loss | OneHot one_hot | Optional clone
    OptionalGetElement clone | OptionalHasElement clone | RMSNormalization rms_norm
    RNN rnn_tanh rnn_relu | Range arange | ReduceL1 norm | ReduceL2 norm | ReduceLogSum sum
    ReduceLogSumExp logsumexp | ReduceMax amax max | ReduceMean mean | ReduceMin amin min
    ReduceProd prod | ReduceSum sum | ReduceSumSquare norm | Resize interpolate
    ReverseSequence flip | RoiAlign grid_sample | RotaryEmbedding addcmul | Scatter scatter
    ScatterElements scatter | ScatterND index_put | SequenceAt clone | SequenceConstruct clone
    SequenceEmpty clone | SequenceErase clone | SequenceInsert clone | SequenceLength clone
    Shrink softshrink | Slice narrow | SoftmaxCrossEntropyLoss cross_entropy
    SpaceToDepth pixel_unshuffle | SplitToSequence split | Sum add | SwiGLU glu | Swish silu
    TensorScatter slice_scatter | ThresholdedRelu threshold | Transpose permute | Trilu triu tril
    Upsample interpolate
"""


@functools.cache
def _table() -> dict[str, list[str]]:
    groups = (group.split() for group in _OTHERS.strip().replace("\n", "|").split("|"))
    return {op: [op.lower()] for op in _SAME.split()} | {op: names for op, *names in groups}


def torch_names(op_type: str, rank: int = 2) -> list[str]:
    """Return the PyTorch ops for an ONNX op over `rank` spatial dimensions; none if unknown."""
    return [name.format(rank) for name in _table().get(op_type, [])]


def onnx_name(spelling: str) -> str | None:
    """Return `onnx::Gemm` for `Gemm` or `onnx::gemm`; `None` if ONNX has no such op."""
    wanted = spelling.strip().lower().removeprefix(PREFIX)
    return next((PREFIX + op for op in _table() if op.lower() == wanted), None)
