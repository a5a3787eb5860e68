"""What each text field of a program's record may hold.

PyTorch evaluates some of them, imports what others name, and pastes more into the source that it
generates. A field with no rule here, such as one that a later PyTorch adds, must be a plain name.
"""

import enum
import functools
import keyword
import re
import sys
from typing import Any

from torch import nn

from halfwise._compat import torch_archive
from halfwise.conversion._export import _cost, _formulas, _targets
from halfwise.conversion._export._entries import Allowance, parsed, quoted
from halfwise.conversion._export._stored import MOST_DIMENSIONS, OWN_LOAD

# A node's other metadata holds paths, lines of source and the history of passes.
KEPT_METADATA = "custom", "nn_module_stack", "source_fn_stack", "torch_fn"
# These fields may hold any text, since PyTorch only stores them, looks them up or quotes them. The
# metadata and the specs on the last line are checked with the record that holds them.
_FREE = re.compile(
    r"ExportedProgram\.torch_version|GraphModule\.treespec_namedtuple_fields key"
    r"|ModuleCallEntry\.fqn|Argument\.as_string(s|_to_argument key)?|ConstantValue\.as_string"
    r"|(Node|GraphModule)\.metadata( key)?|ModuleCallSignature\.(in|out)_spec"
)
_WEIGHT = re.compile(r"\w+Spec\.(parameter|buffer|tensor_constant)_name")
_MAY_BE_EMPTY = "Node.name", "InputToConstantInputSpec.name", "ExportedProgram.verifiers"
_ENDS_A_STRING = re.compile(r'["\\\n\r\0]')
_DERIVED_SIZE = re.compile(r"(?![uz])[\w +*/%(),.-]*", re.ASCII)
# PyTorch follows each of these names from `torch` with `getattr`.
_SOURCE = re.compile(
    r"\w+,(torch(\.nn\.modules\.[a-z]\w*|\.nn\.functional|\._C\._nn)?\.[a-zA-Z]\w*"
    r"|_operator\.[a-z]\w*|(?!torch|math)\w+)"
)
_FACTORIES = {"list", "dict", "set", "tuple", "int", "float", "str", "bool"}


def program_record(data: Any, allowance: Allowance) -> Any:
    """Return the record of a program, which PyTorch may now build. Raise if it may not."""
    return torch_archive.record("ExportedProgram", data, _Rules(allowance).checked)


def check_weight_names(names: list[str], root: nn.Module) -> None:
    """A name is followed with `getattr`, and must not lead out of the modules into Python."""
    whole = set(names)
    taken = set(dir(nn.Module()))
    taken_at_root = {*dir(root), "_guards_fn"}
    for name in names:
        parts = name.split(".", 200)
        folders = (".".join(parts[:end]) for end in range(1, len(parts)))
        is_taken = parts[0] in taken_at_root or not taken.isdisjoint(parts)
        is_odd = _ENDS_A_STRING.search(name) or "." in parts[-1] or not all(parts)
        if is_taken or is_odd or not whole.isdisjoint(folders):
            raise ValueError(f"PyTorch cannot safely give a weight the name {quoted(name)}.")


def check_input_keys(args: Any, names: Any) -> None:
    """Check the keys inside a call's arguments, and the names of those passed by name."""
    for name in names:
        _name(name if isinstance(name, str) else repr(name), "argument")
    pending = [args]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
        elif hasattr(value, "__dataclass_fields__"):
            pending += [getattr(value, name) for name in value.__dataclass_fields__]
        elif not _formulas.is_plain_key(value):
            raise ValueError(f"PyTorch cannot safely check an input with the text {quoted(value)}.")


class _Rules:
    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._size = functools.cache(_formulas.size)
        self._target = functools.cache(_targets.checked)

    def checked(self, place: str, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(place, value)
        match place:
            case "Node" | "GraphModule":
                value.metadata = self._metadata(value.metadata)
            case "TensorMeta":
                self._check_shape(value)
            case "Graph":
                _targets.check_arithmetic(value.nodes)
                _check_placeholders(value.inputs)
            case "ModuleCallSignature":
                self._check_call(value)
            case "CustomObjArgument":
                raise ValueError(f"it holds a pickled object, which could run code. {OWN_LOAD}")
        return value

    def _text(self, place: str, text: str) -> str:
        if place == "SymExpr.expr_str":
            self._size(text)
        elif place == "Node.target":
            self._target(text)
        elif place == "Argument.as_operator":
            _targets.checked_op(text)
        elif place == "ExportedProgram.guards_code":
            return _formulas.guard(text)
        elif place == "ExportedProgram.range_constraints key":
            # PyTorch counts up to the number in the name of a data-dependent size.
            if not (_formulas.SYMBOL.fullmatch(text) or _DERIVED_SIZE.fullmatch(text)):
                raise ValueError(f"it gives a range for {quoted(text)}, which is not a size.")
        elif _WEIGHT.fullmatch(place) or place == "CustomObjArgument.class_fqn":
            pass  # A weight must be among the stored tensors, whose names are checked together.
        elif place == "NamedArgument.name" and (not text or text.isidentifier()):
            pass  # One argument of `uniform_` is called `from`.
        elif not _FREE.fullmatch(place) and (text or place not in _MAY_BE_EMPTY):
            _name(text, place)
        return text

    def _json(self, text: str) -> Any:
        return parsed(text.encode(), self._allowance)

    def _metadata(self, given: dict[str, str]) -> dict[str, str]:
        kept = {key: text for key, text in given.items() if key in KEPT_METADATA}
        if not isinstance(self._json(kept.get("custom") or "{}"), dict):
            raise ValueError("it is damaged: its custom metadata is not a dict.")
        if not all(map(_SOURCE.fullmatch, kept.get("source_fn_stack", "").split(";"))):
            kept.pop("source_fn_stack", None)
        return kept

    def _check_shape(self, meta: Any) -> None:
        """PyTorch multiplies a tensor's sizes together, and expands the product."""
        costs = [self._size(size.value.expr_str) for size in meta.sizes if size.type == "as_expr"]
        try:
            if len(meta.sizes) > MOST_DIMENSIONS:
                raise _cost.TooCostly
            _cost.check_expansion(_cost.of_step("product", costs), _cost.MOST_FOR_A_SHAPE)
        except _cost.TooCostly:
            raise ValueError("the shape of a tensor in it is too large to work out.") from None

    def _check_call(self, signature: Any) -> None:
        self._contexts(self._json(signature.out_spec)[1])
        match self._json(signature.in_spec):
            case [_, {"children_spec": [_, {"type": "builtins.dict", "context": names}]} as spec]:
                check_input_keys(self._contexts(spec), self._json(names))
            case _:
                raise ValueError("it is damaged: its inputs are not arguments and keywords.")

    def _contexts(self, spec: Any) -> list[Any]:
        """Return the keys in a nesting of containers. Raise if loading it would import a module."""
        context = spec["context"]
        if spec["type"] == "collections.defaultdict":
            module, name = context["default_factory_module"], context["default_factory_name"]
            if module != "builtins" or name not in _FACTORIES:
                raise ValueError(f"a defaultdict in it calls {quoted(f'{module}.{name}')}.")
        elif isinstance(context, str) and context.lstrip(" \t\n\r").startswith(("[", "{", '"')):
            _check_enums(context := self._json(context))
        return [context, *(each for part in spec["children_spec"] for each in self._contexts(part))]


def _name(text: str, place: str) -> None:
    if not text.isidentifier() or keyword.iskeyword(text) or text == "self":
        raise ValueError(f"its {place} {quoted(text)} is not a plain name.")


def _check_placeholders(inputs: list[Any]) -> None:
    for argument in inputs:
        # PyTorch pastes a fixed string into a guard as it is.
        if argument.type == "as_string" and _ENDS_A_STRING.search(argument.value.replace("'", '"')):
            raise ValueError(f"PyTorch cannot safely check the argument {quoted(argument.value)}.")


def _check_enums(value: Any) -> None:
    if isinstance(value, dict) and "__enum__" in value:
        module, _, path = value["fqn"].partition(":")
        found: Any = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if not isinstance(found, enum.EnumType):
            raise ValueError(f"it needs the enum {quoted(value['fqn'])}. Import its module first.")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_enums(item)
