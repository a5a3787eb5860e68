"""The options that the kernels take, and the results that have several parts."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class RowNorm(NamedTuple):
    """Layer norm over the last dimensions, which have `shape`; or RMS norm, if not `centred`."""

    shape: tuple[int, ...]
    centred: bool
    eps: float


class ChannelNorm(NamedTuple):
    """Group norm of (batch, channels, ...), or batch norm if `groups` is 0.

    Instance norm has a group for each channel. A batch norm that is not `training` takes its
    statistics from the running ones.
    """

    groups: int
    training: bool
    eps: float
    momentum: float = 0.0


Plan = RowNorm | ChannelNorm
Running = tuple[Tensor, Tensor] | None
# The result, the mean (None for RMS norm) and rstd, which is 1 / sqrt(variance + eps).
Normalised = tuple[Tensor, Tensor | None, Tensor]
# Those of the input, the weight and the bias.
Grads = Sequence[Tensor | None]


class Attention(NamedTuple):
    scale: float
    keep_scale: float  # what dropout multiplies the weights that it keeps by
    causal: bool


class Steps(NamedTuple):
    """The time steps of packed sequences, and the direction in which to take them."""

    sizes: Sequence[int]  # how many sequences reach each step
    reverse: bool


class Recurrence(NamedTuple):
    """What an LSTM's recurrence gives. The last three have a row for each of `output`'s."""

    output: Tensor
    state: Tensor  # float32, as are both kinds of cell
    cell: Tensor
    old_states: Tensor
    old_cells: Tensor
    gates: Tensor  # before their activations


class Pool(NamedTuple):
    """Each holds a number for the height, and one for the width."""

    size: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
