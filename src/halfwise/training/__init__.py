"""Training under a policy: `prepare`, and the types that it returns and takes."""

from halfwise.training._history import Step
from halfwise.training._loss_scale import LossScale
from halfwise.training._optimizer import PreparedOptimizer
from halfwise.training._prepare import prepare
from halfwise.training._schedulers import PreparedScheduler
from halfwise.training._unprepare import float32_state_dict, unprepare

__all__ = [
    "LossScale",
    "PreparedOptimizer",
    "PreparedScheduler",
    "Step",
    "float32_state_dict",
    "prepare",
    "unprepare",
]
