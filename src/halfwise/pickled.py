"""The names that pickles of prepared models, optimizers and schedulers refer to.

They are not for programs to use. Each stays here, and keeps reading the state that it once wrote,
wherever its code moves.
"""

from halfwise._migrations.masters import IdleHook
from halfwise.integrations import LanguageLoss, ModelMethod
from halfwise.runtime import Forward, Generate, HookedCall, ModelRules
from halfwise.training import HeldMethod, History, Scaler, Stepper, Tracker

__all__ = [
    "Forward",
    "Generate",
    "HeldMethod",
    "History",
    "HookedCall",
    "IdleHook",
    "LanguageLoss",
    "ModelMethod",
    "ModelRules",
    "Scaler",
    "Stepper",
    "Tracker",
]
