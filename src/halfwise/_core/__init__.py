"""What several packages share. Nothing here knows of policies or of the runtime."""

from halfwise._core._bisection import Group, blame, least_passing, pruned, shortest_prefix
from halfwise._core._capture import WARM_UP, is_capturing, refuse_capture
from halfwise._core._contents import arrays, tensors_within
from halfwise._core._distance import MOST_DRIFT, as_array, distance, has_nan, is_blank
from halfwise._core._environment import is_set
from halfwise._core._errors import (
    LIBRARIES,
    PrecisionError,
    PrecisionWarning,
    first_line,
    printable,
    suggest,
    type_name,
    user_line,
    warn,
)
from halfwise._core._files import (
    Draft,
    drafting,
    is_among,
    naming_full_disk,
    refuse_overwrite,
    replacing,
)
from halfwise._core._hardware import device_name, has_arithmetic
from halfwise._core._logits import divergence, likely_logits
from halfwise._core._memory import peak_bytes
from halfwise._core._metrics import STATE, Metric, Outputs, as_metric, check_metric
from halfwise._core._nested import flattened, map_tensors, tensors_in
from halfwise._core._progress import Progress, progress_bar
from halfwise._core._random_state import saved_random_state, seeded
from halfwise._core._reachable import Found
from halfwise._core._snapshot import Snapshot, containers_of
from halfwise._core._tolerance import MARGIN, checked_number, figure, lost_gain, too_noisy, unmet

__all__ = [
    "LIBRARIES", "MARGIN", "MOST_DRIFT", "STATE", "WARM_UP",
    "Draft", "Found", "Group", "Metric", "Outputs", "PrecisionError",
    "PrecisionWarning", "Progress", "Snapshot", "arrays", "as_array", "as_metric", "blame",
    "check_metric", "checked_number", "containers_of", "device_name", "distance", "divergence",
    "drafting", "figure",
    "first_line", "flattened", "has_arithmetic", "has_nan", "is_among", "is_blank", "is_capturing",
    "is_set",
    "least_passing", "likely_logits", "lost_gain", "map_tensors", "naming_full_disk", "peak_bytes",
    "printable",
    "progress_bar", "pruned", "refuse_capture",
    "refuse_overwrite", "replacing", "saved_random_state", "seeded",
    "shortest_prefix", "suggest", "tensors_in", "tensors_within", "too_noisy", "type_name", "unmet",
    "user_line", "warn",
]  # fmt: skip
