"""Mixed precision for PyTorch: faster than torch.autocast, and closer to float32."""

from halfwise import distributed, functional, integrations, testing
from halfwise._core import PrecisionError, PrecisionWarning
from halfwise._migrations.pickles import provide_old_paths
from halfwise.conversion import convert
from halfwise.diagnosis import audit, compare, tune
from halfwise.policy import Policy
from halfwise.runtime import Cast, autocast
from halfwise.training import prepare, unprepare

provide_old_paths()

__version__ = "0.1.0"
__all__ = [
    "Cast",
    "Policy",
    "PrecisionError",
    "PrecisionWarning",
    "audit",
    "autocast",
    "compare",
    "convert",
    "distributed",
    "functional",
    "integrations",
    "prepare",
    "testing",
    "tune",
    "unprepare",
]
