"""Export fixes any size of 0 or 1, so a call is first given larger ones where it can take them."""

from collections.abc import Callable, Iterator

from torch import Tensor

from halfwise._compat import torch_export
from halfwise.conversion import _variants
from halfwise.conversion._export._calls import Arguments

Axis = tuple[int, int]  # a tensor's place in the call, and a dimension

_MOST_SPLITS = 4


def tensors_in(call: Arguments) -> list[Tensor]:
    return [leaf for leaf in torch_export.flatten(call)[0] if isinstance(leaf, Tensor)]


def varies(calls: list[Arguments], place: int, dim: int) -> bool:
    """Tell whether the calls differ in one dimension of one tensor."""
    peers = (tensors[place] for tensors in map(tensors_in, calls) if len(tensors) > place)
    return len({peer.shape[dim] for peer in peers if peer.ndim > dim}) > 1


def grown(
    call: Arguments, calls: list[Arguments], names: list[str], runs: Callable[[Arguments], bool]
) -> list[Arguments]:
    """Return larger forms of one of the calls that the model runs, the most general first."""
    tensors = tensors_in(call)
    axes = [(place, dim) for place, tensor in enumerate(tensors) for dim in range(tensor.ndim)]
    ones, empty = ([(p, d) for p, d in axes if tensors[p].shape[d] == n] for n in (1, 0))

    def batches() -> Iterator[list[Axis]]:
        # The batch may be first in every tensor, second in all, or second only in recurrent states.
        for split in len(tensors), 0, *range(min(len(tensors) - 1, _MOST_SPLITS), 0, -1):
            yield [(p, d) for p, d in ones if d == (p >= split) or varies(calls, p, d)]

    found: list[Arguments] = []
    sizes: dict[Axis, int] = {}

    def takes(group: list[Axis]) -> bool:
        # Each group has a size of its own, so that none fits another by chance.
        wanted = dict.fromkeys(group, 2 + len(found)) | sizes
        if wanted != sizes and runs(larger := _resized(call, names, wanted)):
            sizes.update(wanted)
            found.insert(0, larger)
            return True
        return False

    any(map(takes, batches()))
    takes(empty)  # A decoder's cache is empty at its first step.
    for dim in sorted({dim for _, dim in ones}):  # Its later steps take one token.
        group = [axis for axis in ones if axis[1] == dim]
        if not takes(group):  # Its cache may have a single head.
            takes([(place, dim) for place, _ in group if tensors[place].ndim < 4])
    return found


def _resized(call: Arguments, names: list[str], sizes: dict[Axis, int]) -> Arguments:
    """`names` has one for each of the call's tensors."""
    feed = dict(zip(names, tensors_in(call), strict=True))
    wanted = {(names[place], dim): size for (place, dim), size in sizes.items()}
    larger = iter(_variants.resized(feed, wanted).values())
    return torch_export.map_only(Tensor, lambda _: next(larger).clone().contiguous(), call)
