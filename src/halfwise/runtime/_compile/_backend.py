"""Handing a traced graph to the back end, and running what that makes of it."""

import functools
import hashlib
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_dynamo, torch_kernels
from halfwise._core import tensors_in
from halfwise.runtime._compile import _graph
from halfwise.runtime._cublas import with_float32_sums
from halfwise.runtime._mode import without_policy


class Entry(NamedTuple):
    """A call of a prepared model from outside it. The graph may later be given another's token."""

    token: weakref.ref[Tensor]
    wants_gradient: bool
    has_float16: bool


def compile_graph(
    entries: list[Entry],
    accumulators: set[str | None],
    edits: list[Callable[[], None]],
    backend: Any,
    graph: torch.fx.GraphModule,
    inputs: list[Any],
) -> Callable[..., Any]:
    """Return the compiled graph, which tells each model that it enters of the pass."""
    for edit in edits:
        edit()
        graph.recompile()
    places = {id(value): place for place, value in enumerate(inputs)}
    starts = {
        (places[id(token())], *rest): None for token, *rest in entries if id(token()) in places
    }
    with torch_dynamo.backend_settings(_graph.FUNCTIONS, _version()):
        compiled = backend(graph, inputs)
    if accumulators - {"native"}:
        compiled = with_float32_sums(compiled)

    def run(*inputs: Any) -> Any:
        endings = [inputs[place].rules().begin(None, *rest) for place, *rest in starts]
        with without_policy():  # The graph has the policy in it already.
            results = compiled(*inputs)
        for ending in filter(None, endings):
            ending(tensors_in(results))
        return results

    return run


def _version() -> str:
    """Return a digest of all that the handlers go by, apart from what the graph says."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith("HALFWISE_"))
    processor = sorted(torch_kernels.cpu_features()), torch_kernels.uses_onednn()
    settings = kernels.active(), kernels.are_forced(), kernels.is_tiny(1)
    return hashlib.sha256(repr((_source(), variables, processor, settings)).encode()).hexdigest()


@functools.cache
def _source() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(kernels.__file__).parent.parent.rglob("*.py*")):
        if path.parent.name != "__pycache__":
            digest.update(path.read_bytes())
    return digest.hexdigest()
