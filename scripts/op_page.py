"""Writes docs/ops.md from the op table. Run it after changing a rule."""

import collections
import textwrap
from pathlib import Path

import torch

from halfwise.policy._names import catalogue
from halfwise.policy._table import Kind, default_entry

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"

INTRODUCTION = """\
# Ops

<!-- Written by scripts/op_page.py from src/halfwise/policy/_table.py. -->

Every op of PyTorch {version}, with its default [rule](policy.md#rules) and the type that its sums
are kept in when its inputs are half. Use these names in `Policy(ops=...)`. Each stands for all its
spellings: `add` is also `+`, `add_` and `torch.ops.aten.add`. `getitem` and `setitem` are `x[i]`
and `x[i] = y`.
"""

NARROW = """\
## Under a strict policy

These ops have another default under a [strict](policy.md#strict-types) policy, and in conversion.
"""

ACCUMULATORS = {
    Kind.PRODUCT: "float32, in the stock kernel or, on a CPU without half arithmetic, widened",
    Kind.SUM: "float32, in every derivative too",
    Kind.NORM: "float32, in every derivative too; the result has the input's type",
    Kind.COPY: "none in forward, which is exact; float32 in the gradient",
    Kind.UNSOUND: "float32 always, since the stock half kernel is missing or unsafe",
    Kind.MOVE: "none; float32 when called with `accumulate` or `reduce`",
    Kind.COMPOSITE: "that of each op inside",
    Kind.STOCK: "the stock kernel's",
    Kind.UNTOUCHED: "none",
}


def section_of(op: str) -> tuple[str, str]:
    """Return an op's rule and accumulator, as the page words them."""
    rule, kind, *_ = default_entry(op)
    title = "no rule" if kind is Kind.UNTOUCHED else f"`{rule}`"
    return title, ACCUMULATORS[Kind.STOCK if kind is Kind.PROMOTING else kind]


def takes_tensors(op: str) -> bool:
    """Tell an op from a function such as `torch.manual_seed`."""
    names = {op, f"_{op}", *(getattr(f, "__name__", op) for f in catalogue()[op])}
    schemas = [s for name in names for s in torch._C._jit_get_schemas_for_operator(f"aten::{name}")]
    overridable = torch.overrides.get_testing_overrides()
    return (
        not catalogue()[op]
        or any("Tensor" in str(schema) for schema in schemas)
        or any(function in overridable for function in catalogue()[op])
    )


def page() -> str:
    sections = collections.defaultdict(list)
    for op in sorted(filter(takes_tensors, catalogue())):
        sections[section_of(op)].append(op)
    parts = [INTRODUCTION.format(version=".".join(torch.__version__.split(".")[:2]))]
    for title in "`half`", "`float32`", "`follow`", "no rule":
        parts.append(f"## Rule: {title}\n")
        for accumulator in ACCUMULATORS.values():
            if ops := sections[title, accumulator]:
                parts.append(f"Accumulator: {accumulator}.\n")
                parts.append(f"```text\n{textwrap.fill(' '.join(ops), 100)}\n```\n")
    parts.append(NARROW)
    for rule in "half", "follow":
        entries = {op: default_entry(op) for op in sorted(filter(takes_tensors, catalogue()))}
        ops = [op for op, entry in entries.items() if entry.rule != entry.narrow_rule == rule]
        parts.append(f"Rule: `{rule}`.\n\n```text\n{textwrap.fill(' '.join(ops), 100)}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
