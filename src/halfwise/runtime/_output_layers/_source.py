"""What the names in a function's source stand for. Nothing here runs the user's code."""

import ast
import contextlib
import functools
import inspect
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from halfwise._compat import torch_modules
from halfwise.policy import Kind, canonical, default_entry

_SEQUENCES = (list, tuple, nn.ModuleList, nn.Sequential)
_MAPPINGS = (dict, nn.ModuleDict)
# Their functions are known by name, or else pass on what they are given.
_LIBRARIES = {"torch", "numpy", "halfwise", *sys.stdlib_module_names} - {"__main__"}


@functools.lru_cache(maxsize=1024)
def parsed(code: CodeType | None) -> ast.FunctionDef | None:
    try:
        # An indented method parses as the body of a block, whatever its strings hold.
        source = inspect.getsource(code)  # type: ignore[arg-type]
        block = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError, TypeError):
        return None
    found = next((node for node in ast.walk(block) if isinstance(node, ast.FunctionDef)), None)
    return found if found and code and found.name == code.co_name else None


def forward_function(module: nn.Module) -> Any:
    return inspect.getattr_static(type(module), "forward")


def may_multiply(module: nn.Module) -> bool:
    """Most of PyTorch's own layers have no matrix, and so are not worth reading."""
    if not type(module).__module__.startswith("torch.nn.") or next(module.children(), None):
        return True
    return any(nn.parameter.is_lazy(w) or w.ndim > 1 for w in module.parameters())


def is_loss(module: nn.Module) -> bool:
    name = type(module).__name__
    return ("Loss" in name or "Criterion" in name) and next(module.parameters(), None) is None


def unwrapped(function: Any) -> Any:
    """Look through decorators, also those that do not use `functools.wraps`."""
    function = inspect.unwrap(function)
    if inspect.isfunction(function) and function.__code__.co_flags & inspect.CO_VARARGS:
        inner = [value for value in _cells(function).values() if inspect.isfunction(value)]
        if len(inner) == 1 and inner[0] is not function:
            return unwrapped(inner[0])
    return function


def is_product(name: str) -> bool:
    return default_entry(canonical(name)).kind is Kind.PRODUCT


@functools.lru_cache(maxsize=1024)
def has_product(tree: ast.AST) -> bool:
    calls = [name_of(node) for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return any(map(is_product, calls)) or any(isinstance(n, ast.MatMult) for n in ast.walk(tree))


def name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def outer_name(function: Any, name: str) -> list[Any]:
    """Return the code that a function knows by a name which is not its own local's."""
    found = _cells(function).get(name, function.__globals__.get(name))
    return [found] if _is_users_code(found) else []


def _cells(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            found[name] = cell.cell_contents
    return found


def _is_users_code(thing: Any) -> bool:
    if not issubclass(type(thing), FunctionType | ModuleType | type):
        return False
    home = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return str(home).partition(".")[0] not in _LIBRARIES


def member(thing: Any, name: str) -> list[Any]:
    """Look an attribute up without running a property."""
    if isinstance(thing, ModuleType | type):
        found = inspect.getattr_static(thing, name, None)
        found = found.__func__ if isinstance(found, staticmethod) else found
        return [found] if _is_users_code(found) else []
    if not isinstance(thing, nn.Module):
        return [parts_of(thing)] if name in ("items", "values") else []
    if (part := torch_modules.children_of(thing).get(name)) is not None:
        return [part]
    if name in ("items", "values", "children"):
        return [[*thing.children()]]
    # `Module`'s own methods, such as `to`, compute nothing.
    if name != "forward" and hasattr(nn.Module, name):
        return []
    found = inspect.getattr_static(type(thing), name, None)
    if inspect.isfunction(found):
        return [MethodType(found, thing)]
    if isinstance(found, staticmethod | property):
        return [found if isinstance(found, property) else found.__func__]
    held = vars(thing).get(name)
    is_own = isinstance(held, MethodType) and held.__self__ is thing
    return [held] if is_own or any(isinstance(p, nn.Module) for p in parts_of(held)[:1]) else []


def items_of(thing: Any, index: ast.expr) -> list[Any]:
    """Return the parts that a subscript may give. A slice gives one collection."""
    parts = parts_of(thing)
    with contextlib.suppress(ValueError, TypeError, LookupError):
        if not isinstance(index, ast.Slice):
            return [(thing if isinstance(thing, _MAPPINGS) else parts)[ast.literal_eval(index)]]
        ends: Any = index.lower, index.upper, index.step
        return [parts[slice(*(end and ast.literal_eval(end) for end in ends))]]
    return [parts] if isinstance(index, ast.Slice) else parts


def glob(name: ast.expr) -> str:
    """Return a pattern for the strings that an expression may give."""
    if isinstance(name, ast.JoinedStr):
        return "".join(map(glob, name.values))
    return str(name.value) if isinstance(name, ast.Constant) else "*"


def parts_of(thing: Any) -> list[Any]:
    if isinstance(thing, _MAPPINGS):
        return [*thing.values()]
    return [*thing] if isinstance(thing, _SEQUENCES) else []


def unzipped(target: Any, source: Any) -> list[tuple[Any, Any]]:
    """Pair each of a loop's variables with what it runs over."""
    match target, source:
        case ast.Tuple([number, item]), ast.Call(ast.Name("enumerate"), [inner, *_]):
            return [(number, None), *unzipped(item, inner)]
        case ast.Tuple(names), ast.Call(ast.Name("zip"), inners) if len(names) == len(inners):
            return [pair for both in zip(names, inners, strict=True) for pair in unzipped(*both)]
    return [(target, source)]


def leaves(body: list[ast.stmt]) -> bool:
    return bool(body) and isinstance(body[-1], ast.Return | ast.Raise)
