"""Mixed precision for PyTorch: faster than torch.autocast, as right as float32."""

from halfwise import distributed, functional, integrations, testing
from halfwise._errors import PrecisionError, PrecisionWarning
from halfwise._migrations import _pickles
from halfwise.conversion import convert
from halfwise.diagnosis import audit, tune
from halfwise.policy import Policy
from halfwise.runtime import Cast, autocast
from halfwise.training import prepare, unprepare

_pickles.provide_old_paths()

__version__ = "0.1.0"
__all__ = [
    "Cast",
    "Policy",
    "PrecisionError",
    "PrecisionWarning",
    "audit",
    "autocast",
    "convert",
    "distributed",
    "functional",
    "integrations",
    "prepare",
    "testing",
    "tune",
    "unprepare",
]
