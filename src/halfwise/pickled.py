"""The names that pickles of prepared models, optimizers and schedulers refer to.

They are not for programs to use. Each stays here, and keeps reading the state that it once wrote,
wherever its code moves.
"""

from halfwise._migrations._masters import IdleHook
from halfwise.runtime._forward import Forward, HookedCall, ModelRules
from halfwise.runtime._fusions import LanguageLoss
from halfwise.training._history import History
from halfwise.training._loss_scale import Scaler
from halfwise.training._passes import Tracker
from halfwise.training._schedulers import HeldMethod
from halfwise.training._step import Stepper

__all__ = [
    "Forward",
    "HeldMethod",
    "History",
    "HookedCall",
    "IdleHook",
    "LanguageLoss",
    "ModelRules",
    "Scaler",
    "Stepper",
    "Tracker",
]
