"""Writes docs/api.md from the signatures and docstrings. Run it after changing one."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import halfwise as hw

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

INTRODUCTION = """\
# API reference

<!-- Written by scripts/api_page.py from the docstrings in src/halfwise. -->

Every public name, after `import halfwise as hw`. Apart from `hw.__version__`, anything else is
private and may change. Wherever a `policy` is taken, a dtype or its name stands for `Policy(that)`.
"""

VARIABLES = """\
## Environment variables

| variable | sets |
|---|---|
| `HALFWISE_ACCUMULATE` | the default [accumulator](accuracy.md#accumulators) |
| `HALFWISE_CPU_PRODUCTS` | whether [products on the CPU](accuracy.md) are widened to float32 |
| `HALFWISE_KERNELS` | which [kernels](kernels.md) run |
"""

# The page that explains each module's names, and the names that have another.
MODULES = {
    hw: "policy.md",
    hw.policy: "policy.md#rules",
    hw.training: "training.md",
    hw.conversion: "conversion.md",
    hw.diagnosis: "audit.md#findings",
    hw.functional: "accuracy.md",
    hw.testing: "testing.md",
    hw.distributed: "distributed.md",
    hw.integrations: "integrations.md",
}
PAGES = {
    "unprepare": "serving.md#plain-pytorch",
    "Cast": "policy.md#strict-types",
    "Comparison": "comparing.md",
    "PrecisionError": None,
    "PrecisionWarning": None,
    "Report": "reports.md",
    "Row": "comparing.md",
    "audit": "audit.md",
    "compare": "comparing.md",
    "convert": "conversion.md",
    "prepare": "training.md",
    "tune": "tuning.md",
}
# halfwise makes these, so their constructors are private.
RESULTS = {
    *("Comparison", "Conversion", "Finding", "PreparedOptimizer", "PreparedScheduler"),
    *("Report", "Row", "Step"),
}
# A framework calls their methods.
HOOKS = {"Cast", "LightningPrecision"}
COLUMNS = {"Args": "argument | meaning", "Attributes": "attribute | meaning"}


def public() -> dict[Any, dict[str, Any]]:
    """Return each module's names. One that the top level has too is listed only there."""
    return {
        module: {
            name: value
            for name in module.__all__
            if not inspect.ismodule(value := getattr(module, name))
            and (module is hw or getattr(hw, name, None) is not value)
        }
        for module in MODULES
    }


def parameters(function: Any) -> list[str]:
    """Return them without annotations, whose spelling varies with Python and PyTorch."""
    kept = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "unknown")  # The second only words an error.
    ]
    return str(inspect.Signature(kept))[1:-1].replace("'", '"').split(", ")


def signature(name: str, function: Any) -> str:
    text = textwrap.fill(f"{name}({', '.join(parameters(function))})", 96, subsequent_indent="    ")
    return f"```text\n{text}\n```"


def items(body: str) -> list[list[str]]:
    """Split a docstring's section into its `name: meaning` entries."""
    entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
    return [" ".join(entry.split()).split(": ", 1) for entry in entries]


def description(value: Any) -> Iterator[str]:
    for block in inspect.getdoc(value).replace("->", "→").split("\n\n"):
        head, _, body = block.partition(":\n")
        if head in COLUMNS:
            rows = [(f"`{name.replace(', ', '`, `')}`", text) for name, text in items(body)]
            yield table(COLUMNS[head], rows)
        elif head == "Returns":
            text = " ".join(body.split())
            yield textwrap.fill(f"Returns {text[0].lower()}{text[1:]}", 100)
        elif head == "Raises":
            yield table("raises | when", [(f"`{name}`", text) for name, text in items(body)])
        elif head != "Example":  # The linked page has one that runs.
            yield block


def members(kind: type) -> Iterator[tuple[str, str]]:
    for name in vars(kind):
        member = getattr(kind, name, None)
        if name.startswith("_") or not (callable(member) or hasattr(member, "__get__")):
            continue
        call = f"({', '.join(parameters(member))})" if callable(member) else ""
        owner = f"{kind.__name__}." if inspect.ismethod(member) else ""
        yield f"`{owner}{name}{call}`", one_line(inspect.getdoc(member))


def one_line(docstring: str) -> str:
    """Return a docstring as the sentences of a table's cell."""
    text = re.sub(r"Returns:\s+(\w)", lambda found: f"Returns {found[1].lower()}", docstring)
    return " ".join(re.sub(r"Raises:\s+(\w+):", r"Raises `\1`", text).split())


def table(head: str, rows: list[tuple[str, str]]) -> str:
    return "\n".join([f"| {head} |", "|---|---|", *(f"| {a} | {b} |" for a, b in rows)])


def entry(module: Any, name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if not is_error and name not in RESULTS:
        yield signature(f"{prefix(module)}.{name}", value)
    yield from description(value)
    if is_error:
        yield f"It is a `{value.__base__.__name__}`."
    elif inspect.isclass(value) and name not in HOOKS and (rows := list(members(value))):
        yield table("member | meaning", rows)
    if module is hw or name in PAGES:
        yield from guide(PAGES.get(name, MODULES[module]))


def guide(target: str | None) -> Iterator[str]:
    if target:
        title = (PAGE.parent / target.partition("#")[0]).read_text().splitlines()[0]
        yield f"See [{title.removeprefix('# ')}]({target})."


def prefix(module: Any) -> str:
    return module.__name__.replace("halfwise", "hw")


def page() -> str:
    modules = public()
    index = [
        (f"`{prefix(module)}`", ", ".join(f"[`{name}`](#{name.lower()})" for name in names))
        for module, names in modules.items()
    ]
    parts = [INTRODUCTION.rstrip(), table("module | names", index)]
    for module, names in modules.items():
        parts.append(f"## `{prefix(module)}`")
        if module is hw.functional:
            parts += description(module)
        if module is not hw:
            parts += guide(MODULES[module])
        for name, value in names.items():
            parts += entry(module, name, value)
    return "\n\n".join([*parts, VARIABLES])


if __name__ == "__main__":
    PAGE.write_text(page())
