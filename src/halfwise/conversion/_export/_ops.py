"""What single ATen ops need: their roles, their constants, and whether they can be half."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from halfwise._compat import torch_dispatch
from halfwise.conversion._export._programs import arguments, takes_only_shape
from halfwise.conversion._graph import UNKNOWN, Role
from halfwise.conversion._products import sums_nothing
from halfwise.policy import RULES, Kind, OpRule, Trait, catalogue, choose, default_entry, holds

# These ATen ops have no public function, and are as safe as the public ops that they come from.
_INTERNAL = {"to", "slice", "alias", "unsafe_view", "lift_fresh_copy", "unique2"}
_BORROWS_SHAPE = {"expand_as", "view_as", "reshape_as"}


def obstacle(node: fx.Node, op: str) -> str | None:
    """Say why a node cannot run in half."""
    target: Any = node.target
    kind = default_entry(op).kind
    if "::" in op or not (op in catalogue() or op in _INTERNAL or takes_only_shape(op)):
        return UNKNOWN
    if kind is Kind.UNSOUND or "_aa" in target.name():
        return "the op has no sound half kernel"
    is_quiet = kind is Kind.PRODUCT or "dropout" in op
    if torch.Tag.nondeterministic_seeded in target.tags and not is_quiet:
        return "draws random numbers"
    if (
        op in ("item", "as_strided", "as_strided_scatter", "hash_tensor")
        or target is torch.ops.aten.view.dtype
    ):
        return "reads a tensor's memory"
    if op.startswith(("quantize", "dequantize", "fake_quantize", "fused_moving", "to_", "sparse_")):
        return "the op has no rule for half"
    if kind is Kind.NORM and any(user.args[1] and user.users for user in _items(node)):
        return "its statistics are used"
    return None


def _items(node: fx.Node) -> list[fx.Node]:
    return list(node.users) if isinstance(node.meta.get("val"), tuple | list) else []


def role(op: str, argument: str, is_first: bool) -> Role:
    if (is_first and takes_only_shape(op)) or (not is_first and op in _BORROWS_SHAPE):
        return Role.SHAPE
    if op in Trait.ATTENTION and argument == "attn_mask":
        return Role.MASK
    is_fused = op in Trait.ATTENTION or op in Trait.RECURRENT
    if default_entry(op).kind is Kind.PRODUCT and not is_fused:
        is_bias = argument == "bias" or (is_first and op in Trait.BIAS_FIRST)
        return Role.ADDEND if is_bias else Role.FACTOR
    return Role.TIED


def literals(node: fx.Node) -> list[float]:
    """Return the Python numbers that take part in the op's arithmetic."""
    given = arguments(node)
    values = [given.get(name) for name in _numeric_arguments(node.target)]
    return [float(value) for value in values if isinstance(value, int | float)]


@functools.cache
def _numeric_arguments(target: Any) -> list[str]:
    kinds = "Tensor", "number", "Optional[number]"
    formals = torch_dispatch.schema(target).arguments
    return [a.name for a in formals if str(a.type) in kinds or a.name == "value"]


def depth(node: fx.Node, op: str) -> int | None:
    first: Any = node.args[0] if node.args else None
    if op in ("matmul", "mm", "bmm") and isinstance(size := first.meta["val"].shape[-1], int):
        return size
    is_outer = op == "einsum" and "," in first and sums_nothing(first)
    return 1 if is_outer else None


def judge(node: fx.Node, op: str) -> Callable[[OpRule], str | None]:
    """Return what tests a policy's conditions against the call, on tensors without data."""

    def rule(entry: OpRule) -> str | None:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: n.meta.get("val"))
        if callable(entry):
            chosen = entry(*args, **kwargs)
            return chosen and choose(f"rule from the function for {op!r}", chosen, RULES)
        for condition in () if isinstance(entry, str) else entry:
            if holds(condition, op, node.target, tuple(args), dict(kwargs)):  # type: ignore[arg-type]
                return condition.rule
        return None

    return rule
