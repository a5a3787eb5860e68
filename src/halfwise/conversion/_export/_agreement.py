"""Checking an exported program against its module, also on sizes that export did not see."""

import re
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from halfwise._compat import torch_export
from halfwise._core import MOST_DRIFT, distance, has_nan
from halfwise.conversion import _variants
from halfwise.conversion._examples import Feed
from halfwise.conversion._export import _calls
from halfwise.conversion._export._calls import Arguments
from halfwise.conversion._export._original import outputs

_FAST_PATH = (
    "PyTorch's inference path for attention treats float masks and fully masked rows in its own "
    "way. To convert what was trained, call torch.backends.mha.set_fastpath_enabled(False)."
)
_SMALL_SIZE = "It refuses a size of {}, as in {}: the original takes another path there."
_PAST = re.compile("past|cache")


def check_agreement(got: list[Any], wanted: list[Any], name: str, module: nn.Module) -> None:
    if distance(got, wanted) > MOST_DRIFT:
        is_fused = any(isinstance(part, nn.MultiheadAttention) for part in module.modules())
        hint = f" {_FAST_PATH}" if is_fused and torch.backends.mha.get_fastpath_enabled() else ""
        raise ValueError(f"The exported program differs from the model on {name}.{hint}")


class OtherSizes:
    """Export takes it that no dynamic size is 0 or 1, and does not check that as a program runs."""

    def __init__(self, program: ExportedProgram, call: Arguments) -> None:
        self._program, self._signature = program, _calls.Signature(program)
        self._inputs = _calls.user_inputs(program, program.graph)
        self._example = self._signature.feed(call[1] or call[0], self._inputs, "The example")
        described = filter(None, map(_calls.described, self._inputs))
        self._axes = _variants.unvaried([self._example], described)
        groups = _variants.alike(self._example, self._axes, by_place=True)
        pasts = [group for group in groups if all(d > 1 and _PAST.search(n) for n, d in group)]
        self._has_past = bool(pasts)
        self._small = [*((group, 1) for group in groups), *((group, 0) for group in pasts)]
        if pasts and (leading := [(name, dim) for name, dim in self._axes if dim < 2]):
            self._small.append((leading, 1))  # One token of one sequence has guards of its own.
        paths = self._signature.paths([*self._example.values()])
        self._paths = dict(zip(self._example, paths, strict=True))

    def allow_decoding(self) -> None:
        """Let a decoder take an empty cache and a single token. `check` refuses what is wrong.

        A slice by the cache's length is guarded against both, but only for its strides' sake.
        """
        fakes: dict[str, Any] = {node.name: node.meta.get("val") for node in self._inputs}
        for name, dim in _variants.totals(self._example):
            torch_export.unbound_sum(self._program, fakes[name].shape[dim])
        for group, size in self._small if self._has_past else ():
            feed = _variants.resized(self._example, dict.fromkeys(group, size))
            inputs = {self._paths[name]: value for name, value in feed.items()}
            torch_export.allow_size(self._program, self._places(group)[0], size, inputs)

    def check(self, module: nn.Module, exported: nn.Module) -> list[str]:
        """Compare on a size of 1 and on a larger one, for each dynamic dimension. Return notes."""
        example, refusals = self._example, list[str]()

        def results(feed: Feed) -> tuple[list[Any], list[Any]] | None:
            changed = self._signature.call([*feed.values()])
            try:
                wanted = outputs(module, changed, "")
            except ValueError:
                return None
            if has_nan(wanted):  # Cutting may leave only padding, which is no real input.
                return None
            try:
                return outputs(exported, changed, _variants.shapes(feed, example)), wanted
            except ValueError as error:
                refusals.append(f"Unlike the original, it refuses some sizes, such as {error}")
                return None

        def takes(feed: Feed) -> bool:
            if pair := results(feed):
                check_agreement(*pair, _variants.shapes(feed, example), module)
            return bool(pair)

        _variants.second_sizes(example, self._axes, takes)
        for group, size in self._small:
            single = _variants.resized(example, dict.fromkeys(group, size))
            if (pair := results(single)) and distance(*pair) > MOST_DRIFT:
                torch_export.refuse_size(self._program, self._places(group), size)
                refusals.insert(0, _SMALL_SIZE.format(size, _variants.shapes(single, example)))
        return refusals[:1]

    def _places(self, group: list[_variants.Axis]) -> list[tuple[str, int]]:
        return [(self._paths[name], dim) for name, dim in group]
