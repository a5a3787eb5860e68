"""What the nodes of a `.pt2` file may call: whatever only computes."""

import contextlib
import importlib
import re
from typing import Any

from halfwise._compat import torch_archive
from halfwise.conversion._export import _cost
from halfwise.conversion._export._cost import Cost, TooCostly
from halfwise.conversion._export._entries import quoted
from halfwise.conversion._export._formulas import table
from halfwise.conversion._export._stored import OWN_LOAD

_ARITHMETIC = table(
    sum="_operator.add _operator.sub torch.sym_sum",
    product="_operator.mul",
    power="_operator.pow",
    shift="_operator.lshift",
    float="_operator.truediv torch._sym_sqrt torch.sym_sqrt",
    whole="math.trunc math.ceil math.floor torch.sym_int",
    bounded="""_operator.floordiv _operator.mod _operator.rshift _operator.neg _operator.pos
        _operator.abs _operator.eq _operator.ne _operator.lt _operator.le _operator.gt _operator.ge
        _operator.and_ _operator.or_ _operator.not_
        torch.sym_max torch.sym_min torch.sym_float torch.sym_ite torch.sym_not""",
)
_NUMBERS = {"as_int", "as_float", "as_bool", "as_sym_int", "as_sym_float", "as_sym_bool"}
# These call only the graphs and ops that they are given, which are checked in their turn.
_CALLERS = re.compile(
    r"torch\.ops\.higher_order\.(cond|while_loop|while_loop_stack_output|map_impl|scan"
    r"|associative_scan|flex_attention|wrap|wrap_with_autocast|wrap_with_set_grad_enabled"
    r"|invoke_subgraph|invoke_quant|hints_wrapper|strict_mode|tag_activation_checkpoint"
    r"|auto_functionalized|auto_functionalized_v2|with_effects|out_dtype)"
)
# Export records `vmap` and `jvp` as calls of these.
_TRANSFORMS = re.compile(
    r"torch\._functorch\.predispatch\.(lazy_load_decompositions|_(add|remove)_batch_dim"
    r"|_(vmap|jvp)_(in|de)crement_nesting|_(make|unpack)_dual|_(enter|exit)_dual_level"
    r"|_unwrap_for_grad)"
)
_OP = re.compile(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)", re.ASCII)
# The libraries that come with PyTorch and talk to other processes, or serve its compiler or tests.
_OTHER_LIBRARIES = re.compile(
    r"_?c10d.*|_dtensor|device_mesh|fsdp|symm_mem|pippy|bucketing|cplib|streams|export|prim"
    r"|_?inductor.*|aoti.*|static_runtime|debug.*|_test|_torch_testing"
)
# These print, change a setting of the process, or make a view without checking its bounds.
_OTHER_OPS = re.compile(
    r"(aten|prims)::(_print|_backward|_cufft_.*|_test_.*|_reshape_alias(_copy)?|set_data"
    r"|_sparse_.*_unsafe)"
)
_PLACES = re.compile(r"(.*_)?(file|filename|path|dir|directory|url)(_.*)?")
# The experts of a Transformers model call this op. Its module is named here, not by the file.
_DEFINED_IN = {("transformers", "grouped_mm_fallback"): "transformers.integrations.moe"}


def checked(target: str) -> str:
    """Return the name of something that a node may call, or raise."""
    if target in _ARITHMETIC or _CALLERS.fullmatch(target) or _TRANSFORMS.fullmatch(target):
        return target
    return checked_op(target)


def checked_op(target: str) -> str:
    """Return the name of a registered op that only computes, or raise."""
    if (match := _OP.fullmatch(target)) and not _OTHER_LIBRARIES.fullmatch(match[1]):
        if module := _DEFINED_IN.get((match[1], match[2])):
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        schema = torch_archive.dispatched_schema(*match.groups())
        if schema is None and match[1] != "aten":
            raise ValueError(
                f"it calls {quoted(target)}, which is not registered. Import its library first."
            )
        if schema is not None and not _OTHER_OPS.fullmatch(schema.name):
            texts = [a.name for a in schema.arguments if "str" in str(a.type)]
            if not any(map(_PLACES.fullmatch, texts)):
                return target
    raise ValueError(f"it calls {quoted(target)}, which may do more than compute. {OWN_LOAD}")


def check_arithmetic(nodes: list[Any]) -> None:
    """Check that a graph's Python operators get numbers, and that these stay a sensible size."""
    costs: dict[str, Cost] = {}

    def cost(argument: Any) -> Cost:
        if isinstance(value := argument.value, str):
            return costs.get(value, _cost.SIZE)
        if isinstance(value, list):
            return _cost.of_step("sum", [*map(cost, value)])
        return _cost.of_number(value) if isinstance(value, int | float) else cost(value)

    for node in nodes:
        if kind := _ARITHMETIC.get(node.target):
            given = [named.arg for named in node.inputs]
            allowed = {"as_sym_ints"} if node.target == "torch.sym_sum" else _NUMBERS
            if not all(argument.type in allowed for argument in given):
                raise ValueError(f"it gives {node.target} something that is not a number.")
            try:
                result = _cost.of_step(kind, [*map(cost, given)])._replace(terms=1, degree=0)
            except TooCostly:
                raise ValueError(f"its {node.target} makes too large a number.") from None
        else:
            result = _cost.SIZE
        for output in node.outputs:
            if output.type in ("as_sym_int", "as_sym_float", "as_sym_bool"):
                is_float = output.type == "as_sym_float" and (not kind or result.is_float)
                costs[output.value.value] = result._replace(is_float=is_float)
