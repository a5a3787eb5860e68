"""`optimizer.grad`: `torch.autograd.grad` at a loss scale of its own."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfwise._compat import torch_distributed
from halfwise._core import map_tensors, refuse_capture, tensors_in
from halfwise.runtime import running
from halfwise.training._agreement import least
from halfwise.training._graph import Graph, nodes_of
from halfwise.training._loss_scale import scaled, unscaled
from halfwise.training._verdict import Norms


def true_gradients(stepper: Any, outputs: Any, inputs: Any, kwargs: dict[str, Any]) -> Any:
    """Return the gradients. If they overflow, try again at a lower scale, for this call alone."""
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    inputs = inputs if isinstance(inputs, Tensor | dict) else list(inputs)
    scaler, stepper.gave_gradients = stepper.scaler, True
    graph = Graph(stepper.policy, scaler.awaits_float16)
    with contextlib.closing(graph), running(graph):
        graph.visit(nodes_of(outputs))
        graph.scale = stepper.scale_for(graph, outputs[0].device)
        graph.arm()
        if graph.scale is None:
            return torch.autograd.grad(outputs, inputs, **kwargs)
        if scaler.is_dynamic:
            refuse_capture(
                "optimizer.grad is repeated when it overflows, which the host has to see",
                "Use bfloat16, or give prepare a fixed loss_scale.",
            )
            kwargs = {**kwargs, "retain_graph": True}  # for another try
        # Where backward mixes the ranks' gradients, they must all repeat it, at one scale.
        is_shared = graph.mixes_ranks and torch_distributed.is_running()
        groups = (stepper.known_groups() or [dist.group.WORLD]) if is_shared else []
        while True:
            scale, graph.raw = graph.scale, []
            grads = torch.autograd.grad([scaled(o, scale) for o in outputs], inputs, **kwargs)
            if (
                not scaler.is_dynamic
                or _are_finite([*tensors_in(grads), *(raw.values for raw in graph.raw)], groups)
                or not _are_finite(outputs, groups)
                or scaler.is_lowest(float(scale))
            ):
                return map_tensors(lambda grad: unscaled(grad, scale), grads)  # noqa: B023
            graph.scale = scale / 2


def _are_finite(tensors: Iterable[Tensor], groups: list[Any]) -> bool:
    found = [tensor.detach() for tensor in tensors]
    return bool(least(Norms.of_gradients(found, found).are_finite().float(), groups))
