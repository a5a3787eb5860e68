"""`_float32_products` for traced code, where the graph shows what a product's factors came from."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from halfwise._compat import torch_dynamo
from halfwise._compat.torch_compile import at_trace_time
from halfwise.ops import Op, factors, float_tensors
from halfwise.policy import canonical
from halfwise.runtime._cast_sites import cast_site
from halfwise.runtime._compile import _graph
from halfwise.runtime._float32_products import VIEWS, is_ruled
from halfwise.runtime._scope import Scope

# A graph may hold `.T`, `.H` and `.data` as ops of these names.
_VIEWS = VIEWS | {"numpy_t", "matrix_h", "get_data_attr"}


def _casts() -> set[Node]:
    return torch_dynamo.notes().setdefault("casts", set())


@at_trace_time
def note(func: Callable[..., Any]) -> None:
    """Note that the traced function's variable `result` comes from a cast to float32."""
    for code, offset in torch_dynamo.traced_callers():
        if code.co_name != "__torch_function__":
            if cast_site(func, code, offset).is_explicit:
                _casts().add(torch_dynamo.traced_nodes("result"))
            return


def keeps_float32(op: Op, scope: Scope) -> bool:
    """Tell whether every factor in the traced function's `args` and `kwargs` was cast."""
    if not _casts() or is_ruled(op, scope):
        return False
    nodes: dict[int, Node] = {}

    def example(node: Node) -> Any:
        value = node.meta.get("example_value")
        if id(value) not in nodes or not _was_cast(node):  # `x` and `x.float()` may share one.
            nodes[id(value)] = node
        return value

    args, kwargs = map_arg([*map(torch_dynamo.traced_nodes, ("args", "kwargs"))], example)
    if args is None or kwargs is None:
        return False
    found = factors(op, args, kwargs, float_tensors((*args, *kwargs.values())))
    return bool(found) and all(_was_cast(nodes[id(tensor)]) for tensor in found)


def _was_cast(node: Any) -> bool:
    while isinstance(node, Node) and node not in _casts():
        if call := _graph.call_in(node):
            name, args = call[0].op.name, call[1]
        elif node.target is getattr:
            name, args = str(node.args[1]), node.args
        else:
            name, args = getattr(node.target, "__name__", str(node.target)), node.args
        is_half = getattr(node.meta.get("example_value"), "itemsize", 4) != 4
        node = args[0] if args and canonical(name) in _VIEWS and not is_half else None
    return isinstance(node, Node)
