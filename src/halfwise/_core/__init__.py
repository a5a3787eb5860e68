"""What several packages share. Nothing here knows of policies or of the runtime."""

from halfwise._core._bisection import Group, blame, least_passing, pruned, shortest_prefix
from halfwise._core._distance import MOST_DRIFT, as_array, distance, has_nan, is_blank
from halfwise._core._nested import flattened, map_tensors, tensors_in
from halfwise._core._progress import Progress
from halfwise._core._random_state import saved_random_state, seeded
from halfwise._core._reachable import Found
from halfwise._core._snapshot import Snapshot, containers_of
from halfwise._core._tolerance import MARGIN, checked_number, figure, lost_gain, too_noisy, unmet

__all__ = [
    "MARGIN", "MOST_DRIFT", "Found", "Group", "Progress", "Snapshot", "as_array", "blame",
    "checked_number", "containers_of", "distance", "figure", "flattened", "has_nan", "is_blank",
    "least_passing", "lost_gain", "map_tensors", "pruned", "saved_random_state", "seeded",
    "shortest_prefix", "tensors_in", "too_noisy", "unmet",
]  # fmt: skip
