"""Training under a policy: `prepare`, and the types that it returns and takes."""

from halfwise.training._log import Step
from halfwise.training._optimizer import PreparedOptimizer
from halfwise.training._prepare import prepare
from halfwise.training._scale import LossScale
from halfwise.training._scheduler import PreparedScheduler
from halfwise.training._weights import float32_state_dict

__all__ = [
    "LossScale",
    "PreparedOptimizer",
    "PreparedScheduler",
    "Step",
    "float32_state_dict",
    "prepare",
]
