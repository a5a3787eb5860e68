"""Training under a policy: `prepare`, and the types that it returns and takes."""

from halfwise.training._backward import PreparedBackward as PreparedBackward
from halfwise.training._derivatives import true_gradients as true_gradients
from halfwise.training._graph import sum_in_float32 as sum_in_float32
from halfwise.training._history import History as History, Step
from halfwise.training._loss_scale import (
    LossScale,
    Scaler as Scaler,
    as_loss_scale as as_loss_scale,
    scaled as scaled,
)
from halfwise.training._optimizer import PreparedOptimizer
from halfwise.training._owners import drop_note as drop_note
from halfwise.training._passes import Tracker as Tracker
from halfwise.training._prepare import prepare, watch as watch
from halfwise.training._schedulers import (
    HeldMethod as HeldMethod,
    PreparedScheduler,
    is_scheduler as is_scheduler,
)
from halfwise.training._step import Stepper as Stepper
from halfwise.training._unprepare import float32_state_dict, unprepare
from halfwise.training._update import Update as Update
from halfwise.training._weight_types import store_weights as store_weights

__all__ = [
    "LossScale",
    "PreparedOptimizer",
    "PreparedScheduler",
    "Step",
    "float32_state_dict",
    "prepare",
    "unprepare",
]
