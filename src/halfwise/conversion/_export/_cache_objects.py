"""Transformers' caches, to and from the plain tensors that a program can take and return.

The plain form is a list with a tuple for each layer: its keys, its values, and any other tensors.
Nothing is registered with PyTorch, so a saved program needs no cache class.
"""

import copy
import sys
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_export
from halfwise._core import flattened

Plain = list[tuple[Tensor, ...]]


def _classes() -> Any:
    """No cache exists unless this module is imported."""
    return sys.modules.get("transformers.cache_utils")


def is_cache(value: Any) -> bool:
    return _classes() is not None and isinstance(value, _classes().Cache)


def needs_plain_form(value: Any) -> bool:
    """A class that the user registered is kept, unless that would lose a layer or its position."""
    if not is_cache(value):
        return False
    return not (torch_export.is_container(value) and is_filled(value) and not any(value.is_sliding))


def is_filled(cache: Any) -> bool:
    return cache is not None and all(any(map(_tensors, part.layers)) for part in _parts(cache))


def plain(cache: Any) -> Plain:
    return [*map(_tensors, _layers(cache))]


def rebuilt(cache: Any, tensors: Plain, into: Any = None) -> Any:
    """Return a cache like this one, which holds other tensors. It is `into`, if that is given."""
    given = iter(tensors)

    def layer_like(old: Any) -> Any:
        layer, own = copy.copy(old), iter(next(given))
        swapped = torch_export.map_only(Tensor, lambda t: next(own, t), vars(old))
        vars(layer).update(swapped if _tensors(old) else copy.deepcopy(vars(old)))
        return layer

    result = copy.copy(cache) if into is None else into
    if len(parts := _parts(cache)) > 1:
        result.self_attention_cache, result.cross_attention_cache = map(copy.copy, parts)
        result.is_updated = dict(cache.is_updated)
    for old, new in zip(parts, _parts(result), strict=True):
        new.layers = [*map(layer_like, _layers(old))]
    return result


def template(used: Any, unused: Any = None) -> Any:
    """Return a cache's layout without its numbers. What an encoder adds is as in `unused`."""
    result = rebuilt(used, torch_export.map_only(Tensor, lambda t: t.to("meta"), plain(used)))
    if unused is not None and len(parts := _parts(result)) > 1 and not is_filled(_parts(unused)[1]):
        parts[1].layers = copy.deepcopy(_parts(unused)[1].layers)
        result.is_updated = dict(unused.is_updated)
    return result


def filled(cache: Any, like: Any, beside: Tensor) -> Plain:
    """Return a cache's tensors, or blanks if it is unused. `beside` has the batch and device."""
    if cache is not None and any(tensors := plain(cache)):
        return tensors
    if any(map(is_filled, _parts(like)[1:])):
        raise ValueError(
            "This model takes a cache that already holds the encoder's keys and values. Convert "
            "its first step apart, from an example with no cache."
        )

    def blank(layer: Any, tensor: Tensor) -> Tensor:
        shape = [len(beside), *tensor.shape[1:]][: tensor.ndim]
        if _grows(layer, tensor):
            shape[-2] = 0
        return beside.new_zeros(shape, dtype=tensor.dtype)

    return [tuple(blank(layer, tensor) for tensor in _tensors(layer)) for layer in _layers(like)]


def fixed_dimensions(like: Any) -> list[set[int]]:
    """Return those of each tensor that never vary. Export would not find them all."""
    pairs = ((layer, tensor) for layer in _layers(like) for tensor in _tensors(layer))
    return [set(range(1, t.ndim)) - ({t.ndim - 2} if _grows(x, t) else set()) for x, t in pairs]


def check_returned(cache: Any, results: list[Any]) -> None:
    """A program can write to the tensors that it is given, but cannot make them longer."""
    is_returned = any(result is cache for result in results)
    if not is_returned and any(isinstance(x, _classes().DynamicLayer) for x in _layers(cache)):
        raise ValueError(
            "The model extends its cache, but does not return it. Make it return the cache, as "
            "with use_cache=True."
        )


def check_counts(before: Any, after: Any) -> None:
    """Raise if a call of the model changed a number that export would fix."""
    for old, new in zip(_layers(before), _layers(after), strict=False):
        counts = [[v for v in flattened(vars(each)) if type(v) is int] for each in (old, new)]
        if _tensors(old) and counts[0] != counts[1]:
            raise ValueError(
                f"A {type(new).__name__} in the cache counts its tokens in Python, so a program "
                "would be right at one position only. Convert the model with use_cache=False."
            )


def _grows(layer: Any, tensor: Tensor) -> bool:
    is_dynamic = isinstance(layer, _classes().DynamicLayer)
    return is_dynamic and (tensor is layer.keys or tensor is layer.values)


def _parts(cache: Any) -> list[Any]:
    if isinstance(cache, _classes().EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _tensors(layer: Any) -> tuple[Tensor, ...]:
    """A layer that is unused has at most a count."""
    found = tuple(leaf for leaf in flattened(vars(layer)) if isinstance(leaf, Tensor))
    return found if any(tensor.ndim > 1 for tensor in found) else ()


def _layers(cache: Any) -> list[Any]:
    return [_unwindowed(layer, part) for part in _parts(cache) for layer in part.layers]


def _unwindowed(layer: Any, cache: Any) -> Any:
    """Return a whole layer for one that keeps only a sliding window, which the mask also applies.

    Such a layer counts its tokens in Python, and export would fix that count.
    """
    classes = _classes()
    if type(layer) is classes.DynamicSlidingWindowLayer:
        whole = classes.DynamicLayer()
    elif type(layer) is classes.StaticSlidingWindowLayer:
        whole = classes.StaticLayer(max(each.get_max_length() for each in cache.layers))
    else:
        return layer
    if layer.is_initialized:
        count = layer.get_seq_length()
        if 0 <= whole.get_max_length() < count:
            raise ValueError("A static cache is past its sliding window. Use a DynamicCache.")
        kept = [tensor[..., :count, :] for tensor in (layer.keys, layer.values)]
        whole.update(*(F.pad(tensor, (0, 0, count - tensor.shape[-2], 0)) for tensor in kept))
    return whole
