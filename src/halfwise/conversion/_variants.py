"""Inputs that are made from an example: with other sizes, and with other strides."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from halfwise.conversion._examples import Feed, Input

Axis = tuple[str, int]  # an input's name, and a dimension

# Sizes to try: one more changes the parity, double keeps multiples, and less stays under a maximum.
_STEPS: list[Callable[[int], int]] = [
    lambda size: size + 1,
    lambda size: 2 * size,
    lambda size: size - 1,
    lambda size: size // 2,
]


def arrays(feed: Feed) -> dict[str, Any]:
    return {name: v for name, v in feed.items() if isinstance(v, torch.Tensor | np.ndarray)}


def is_void(feed: Feed) -> bool:
    """Tell whether an example has arrays, but not one finite number in them."""

    def has_number(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return bool(value.isfinite().any())
        return bool(np.isfinite(value).any() if value.dtype.kind in "fc" else value.size)

    if any(isinstance(value, list | dict) for value in feed.values()):
        return False
    given = list(arrays(feed).values())
    # Beside arrays, a single float or flag is an option. A single integer may be a token.
    data = [v for v in given if v.ndim or "int" in str(v.dtype)] or given
    return bool(data) and not any(map(has_number, data))


def smallest(feeds: Mapping[str, Feed]) -> str:
    """Return the name of the cheapest example, but not of an empty one if there is another."""

    def cost(name: str) -> tuple[int, int]:
        sizes = [value.nbytes for value in arrays(feeds[name]).values()]
        return sizes.count(0), sum(sizes)

    return min(feeds, key=cost)


def unvaried(feeds: Sequence[Feed], inputs: Iterable[Input]) -> list[Axis]:
    """Return the dynamic dimensions that have one size in all the examples."""
    axes, masks = [], totals(feeds[0])
    for name, _, wanted in inputs:
        shapes = {tuple(given[name].shape) for given in map(arrays, feeds) if name in given}
        for dim, sizes in enumerate(zip(*shapes, strict=False)):
            if len(set(sizes)) == 1 and (wanted is None or not isinstance(wanted[dim], int)):
                axes.append((name, dim))
    return [axis for axis in axes if axis not in masks]


def totals(feed: Feed) -> dict[Axis, tuple[Axis, Axis]]:
    """Find each mask that is as long as a decoder's cache and its new tokens together."""
    shapes = {name: value.shape for name, value in arrays(feed).items() if value.ndim > 1}
    masks = [name for name in shapes if "mask" in name.lower()]
    pasts = [(name, len(s) - 2) for name, s in shapes.items() if len(s) > 3 and name not in masks]
    news = [(name, 1) for name, s in shapes.items() if len(s) < 4 and name not in masks]
    return {
        (mask, len(shapes[mask]) - 1): (past, new)
        for mask in masks
        for past in pasts[:1]
        for new in news[::-1]
        if shapes[past[0]][past[1]] + shapes[new[0]][1] == shapes[mask][-1]
    }


def second_sizes(
    feed: Feed, axes: list[Axis], takes: Callable[[Feed], bool], level: int = 0
) -> list[Axis]:
    """Offer other sizes of the axes until `takes` accepts one. Return the axes left without."""
    for step in _STEPS if axes else ():
        sizes = {(name, dim): step(feed[name].shape[dim]) for name, dim in axes}
        if min(sizes.values()) > 0 and takes(resized(feed, sizes)):
            return []
    # Dimensions that must agree have one size, and most often one place.
    for depth in range(level, 2):
        if len(parts := alike(feed, axes, by_place=bool(depth))) > 1:
            return [axis for part in parts for axis in second_sizes(feed, part, takes, depth + 1)]
    return axes


def alike(feed: Feed, axes: list[Axis], by_place: bool) -> list[list[Axis]]:
    """Group the axes by their size."""
    groups = defaultdict(list)
    for name, dim in axes:
        groups[feed[name].shape[dim], by_place and dim].append((name, dim))
    return list(groups.values())


def resized(feed: Feed, sizes: Mapping[Axis, int]) -> Feed:
    """Return an example that is cut short, or repeated, to other sizes."""
    result, sizes = dict(feed), dict(sizes)
    for total, parts in totals(feed).items():
        sizes[total] = sum(sizes.get(axis, feed[axis[0]].shape[axis[1]]) for axis in parts)
    for (name, dim), size in sizes.items():
        value = result[name]
        if value.shape[dim]:
            places = [place % value.shape[dim] for place in range(size)]
            result[name] = value[(*[slice(None)] * dim, places)]
        else:
            shape = *value.shape[:dim], size, *value.shape[dim + 1 :]
            is_tensor = isinstance(value, torch.Tensor)
            result[name] = value.new_ones(shape) if is_tensor else np.ones(shape, value.dtype)
    return result


def restrided(feed: Feed) -> Feed | None:
    """Return an example with its images channels-last and its matrices transposed in memory."""
    others = {
        name: value.movedim(dim, -1).contiguous().movedim(-1, dim)
        for name, value in feed.items()
        if isinstance(value, torch.Tensor) and value.ndim > 1 and value.layout == torch.strided
        for dim in [int(value.ndim > 2)]
    }
    return None if all(value.is_contiguous() for value in others.values()) else feed | others


def shapes(feed: Feed, before: Feed) -> str:
    """Name the shapes that differ from an example's."""
    changed = defaultdict(list)
    for name, value in arrays(feed).items():
        if value.shape != before[name].shape:
            changed[str(list(value.shape))].append(name)
    return ", ".join(
        f"{name} {shape}"
        for shape, (first, *rest) in changed.items()
        for name in ([first, *rest] if len(rest) < 3 else [f"{first} and {len(rest)} more"])
    )
