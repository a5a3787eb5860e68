"""Which values a normalisation takes together, and its options."""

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
