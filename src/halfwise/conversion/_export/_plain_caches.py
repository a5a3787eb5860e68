"""Calls that pass Transformers' caches: the original is given tensors, and the result caches."""

import contextlib
import copy
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from halfwise._compat import torch_export
from halfwise._core import MOST_DRIFT, distance, flattened
from halfwise.conversion._export import _cache_objects as objects
from halfwise.conversion._export._calls import Arguments, Signature
from halfwise.conversion._export._original import result_of
from halfwise.conversion._export._programs import leaves

Given = dict[Any, Any]  # a call's arguments, by position or by name


class PlainCaches:
    """Where a model takes and returns caches. It is false if the model does neither."""

    def __init__(self, model: nn.Module, calls: list[Arguments]) -> None:
        self._taken: Given = {}  # an argument's place -> its template
        self._returned: dict[int, tuple[Any, Any]] = {}  # a result's -> that, and the argument's
        self._waiting: dict[int, Given] = {}  # each thread's caches, while its call runs
        if "transformers.cache_utils" not in sys.modules:
            return
        examples = [*map(_given, calls)]
        caches = {p: v for e in examples for p, v in e.items() if objects.needs_plain_form(v)}
        # An unused cache does not know its layers yet, so run the fullest example to see them.
        best = max(examples, key=lambda e: sum(objects.is_filled(e.get(p)) for p in caches))
        failure = f"The model fails on example {[*map(id, examples)].index(id(best)) + 1}"
        best = best | {place: cache for place, cache in caches.items() if best.get(place) is None}
        used = best | {place: copy.deepcopy(best[place]) for place in caches}
        result = result_of(model, _call(used), failure)
        results, self._nesting = torch_export.flatten(result, objects.is_cache)
        for index, leaf in enumerate(results):
            if objects.needs_plain_form(leaf) or (caches and objects.is_cache(leaf)):
                place = next((place for place in caches if used[place] is leaf), None)
                self._returned[index] = objects.template(leaf), place
        for place in caches:
            objects.check_returned(used[place], results)
            self._taken[place] = objects.template(used[place], best[place])
        if caches:
            with self.applied(model):
                got = self._nesting.flatten_up_to(
                    result_of(model, self.plain(_call(best)), failure)
                )
            others = [index for index in range(len(results)) if index not in self._returned]
            if (
                distance(*(leaves([each[i] for i in others]) for each in (got, results)))
                > MOST_DRIFT
            ):
                raise ValueError(
                    "The model's cache holds more than its tensors, so no program can take it. "
                    "Convert the model with use_cache=False."
                )

    def __bool__(self) -> bool:
        return bool(self._taken or self._returned)

    def plain(self, call: Arguments) -> Arguments:
        """Return a call with tensors for its caches."""
        given = _given(call)
        return _call(given | {p: _plain(given, p, like) for p, like in self._taken.items()})

    def fixed_dimensions(self, call: Arguments) -> dict[Tensor, set[int]]:
        given = _given(call)
        return {
            tensor: dims
            for p, like in self._taken.items()
            for tensor, dims in zip(
                flattened(given[p]), objects.fixed_dimensions(like), strict=True
            )
        }

    def labelled(self, labels: list[str]) -> list[str]:
        """Mark the labels of those of the program's results that are parts of a cache."""
        marks = []
        for index in range(self._nesting.num_leaves):
            like, _ = self._returned.get(index, (None, None))
            marks += [""] if like is None else [" cache"] * len(flattened(objects.plain(like)))
        return [label + mark for label, mark in zip(labels, marks, strict=True)]

    @contextlib.contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Make the original take and return the plain form, for as long as this lasts."""
        running: Given = {}

        def take(_: object, args: Any, kwargs: Any) -> Arguments:
            given = _given((args, kwargs))
            running.update({p: objects.rebuilt(c, given[p]) for p, c in self._taken.items()})
            return _call(given | running)

        def give(_: object, __: object, result: Any) -> Any:
            for place, cache in running.items():
                objects.check_counts(self._taken[place], cache)
            results, nesting = torch_export.flatten(result, objects.is_cache)
            flat = [objects.plain(v) if i in self._returned else v for i, v in enumerate(results)]
            return torch_export.unflatten(flat, nesting)

        with contextlib.ExitStack() as stack:
            if self:
                stack.enter_context(
                    model.register_forward_pre_hook(take, prepend=True, with_kwargs=True)
                )
                stack.enter_context(model.register_forward_hook(give))
            yield

    def restore(self, converted: nn.Module, signature: Signature) -> None:
        """Make a converted module take caches, update them in place and return them."""
        take = functools.partial(self._take, signature)
        converted.register_forward_pre_hook(take, prepend=True, with_kwargs=True)
        converted.register_forward_hook(self._give)

    def _take(self, signature: Signature, _: object, args: Any, kwargs: Any) -> Arguments:
        given = dict(zip(signature.names, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs):
            raise TypeError(f"The model takes these, each once: {', '.join(signature.names)}.")
        strays = [n for n, v in given.items() if objects.is_cache(v) and n not in signature.names]
        caches: Given = {}
        for place, like in self._taken.items():
            name = signature.names[place] if isinstance(place, int) else place
            if name not in given and strays:  # Transformers has two names for the argument.
                given[name] = given.pop(strays.pop(0))
            if objects.is_cache(given.get(name)):
                caches[place] = given[name]
            given[name] = _plain(given, name, like)
        call = signature.typed(given, may_copy_state=True)
        for place, cache in caches.items():  # A static one must hold what the program writes to.
            objects.rebuilt(self._taken[place], _given(call)[place], cache)
        self._waiting[threading.get_ident()] = caches
        return call

    def _give(self, _: object, __: object, result: Any) -> Any:
        caches = self._waiting.pop(threading.get_ident())
        results = self._nesting.flatten_up_to(result)
        for index, (like, place) in self._returned.items():
            results[index] = objects.rebuilt(like, results[index], caches.get(place))
        return torch_export.unflatten(results, self._nesting)


def _given(call: Arguments) -> Given:
    return {**dict(enumerate(call[0])), **call[1]}


def _call(given: Given) -> Arguments:
    args = tuple(value for place, value in given.items() if isinstance(place, int))
    return args, {place: value for place, value in given.items() if isinstance(place, str)}


def _plain(given: Given, place: Any, like: Any) -> Any:
    if (cache := given.get(place)) is not None and not objects.is_cache(cache):
        return cache
    tensors = (v for v in torch_export.flatten(given, objects.is_cache)[0] if isinstance(v, Tensor))
    return objects.filled(cache, like, max(tensors, key=lambda tensor: tensor.ndim > 1))
