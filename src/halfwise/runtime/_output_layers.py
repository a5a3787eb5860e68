"""Finding a model's output layers: the products whose results it returns and does not multiply.

This reads the source of each `forward`, and runs nothing. A trial run could have side effects, and
learning from the first pass would make that pass differ from the others. Both sides of every branch
count, and a function that is not known passes on whatever it is given.
"""

import ast
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from types import CodeType, MethodType
from typing import Any, NamedTuple

from torch import nn

from halfwise._compat import torch_modules
from halfwise.policy import Kind, canonical, default_entry

# These multiply too, but a rounding at their end is not the one that matters.
_INNER = ("attention", "lstm", "gru", "rnn")
_NO_VALUES = ("shape", "size", "dtype", "device", "ndim", "dim", "numel")
_COLLECTIONS = (list, nn.ModuleList, nn.ModuleDict, nn.Sequential)
# Loops that are nested deeper than this are read once.
_MOST_LOOPS = 3


class _Product(NamedTuple):
    module: nn.Module
    node: ast.AST | None


class _Value(NamedTuple):
    """What is known of an expression."""

    products: frozenset[_Product] = frozenset()  # the last ones that it may come from
    things: tuple[Any, ...] = ()  # the modules, methods and collections of them that it may be

    def __or__(self, other: "_Value") -> "_Value":
        things = {id(thing): thing for thing in (*self.things, *other.things)}
        return _Value(self.products | other.products, (*things.values(),))


_NOTHING = _Value()


def output_layers(model: nn.Module) -> set[nn.Module]:
    """Return the modules whose own code has a product that gives one of the model's results."""
    flow = _Flow()
    try:
        has_forward = _forward_of(model) is not nn.Module.forward
        returned = flow.call(model, _NOTHING).products if has_forward else frozenset()
    except Exception:  # A model that is too odd to read still trains, with its outputs rounded.
        return set()
    if not returned:  # It only holds models, as a `ModuleDict` does.
        return {layer for part in model.children() for layer in output_layers(part)}
    # A head may also feed other layers, as a VAE's mean does. Any deeper, that is a hidden state.
    near = set(model.children())
    heads = {p for p in returned if p.module in near and p not in flow.added}
    found = {product.module for product in (returned - flow.multiplied) | heads}
    # In a loop over indices, any layer seems to feed any other.
    homes = {product.module for product in returned}
    return found or {[module for module in model.modules() if module in homes][-1]}


class _Flow:
    """Follows the results of products through a model."""

    def __init__(self) -> None:
        self.multiplied: set[_Product] = set()
        self.added: set[_Product] = set()  # to another's result, as in a residual stream
        self.running: list[tuple[nn.Module, Any]] = []
        self.loops = 0

    def call(self, thing: Any, given: _Value) -> _Value:
        """Return what a module or its method gives. Every argument counts as all of them."""
        if isinstance(thing, nn.DataParallel | nn.parallel.DistributedDataParallel):
            thing = thing.module
        is_module = isinstance(thing, nn.Module)
        module = thing if is_module else thing.__self__
        function: Any = _forward_of(module) if is_module else thing.__func__
        if (module, function) in self.running or not _may_multiply(module):
            return _Value(given.products)
        code = getattr(inspect.unwrap(function), "__code__", None)
        tree = None if function is nn.Module.forward else _parsed(code)
        self.running.append((module, function))
        try:
            if tree is None:
                return self._guess(module, given)
            return _Frame(self, module, function, tree, given).result
        finally:
            self.running.pop()

    def multiply(self, given: _Value, product: _Product | None) -> _Value:
        self.multiplied |= given.products
        return _Value(frozenset([product] if product else ()))

    def _guess(self, module: nn.Module, given: _Value) -> _Value:
        """With no source, take the parts to run in the order that they were added."""
        for part in module.children():
            is_list = isinstance(part, nn.ModuleList | nn.ModuleDict)
            given = self._guess(part, given) if is_list else self.call(part, given)
        is_layer = next(module.children(), None) is None
        return self.multiply(given, _Product(module, None)) if is_layer else given


class _Frame:
    """One call of a method."""

    def __init__(self, flow: _Flow, module: nn.Module, function: Any, tree: Any, given: _Value):
        self._flow, self._module, self._function = flow, module, function
        names = [node.arg for node in ast.walk(tree.args) if isinstance(node, ast.arg)]
        self._names = dict.fromkeys(names, given)
        if first := [*tree.args.posonlyargs, *tree.args.args][:1]:
            self._names[first[0].arg] = _Value(things=(module,))
        self.result = _NOTHING
        self._run(tree.body)

    def _run(self, body: Iterable[ast.AST]) -> None:
        for node in body:
            match node:
                case ast.Assign([ast.Tuple(names)], ast.Tuple(items)) if len(names) == len(items):
                    for target, found in zip(names, [*map(self._of, items)], strict=True):
                        self._assign(target, found)
                case ast.Assign(targets, value):
                    found = self._of(value)
                    for target in targets:
                        self._assign(target, found)
                case ast.AnnAssign(target, _, value):
                    self._assign(target, self._of(value))
                case ast.AugAssign(target, op, value):
                    self._assign(target, self._of(ast.BinOp(target, op, value)))
                case ast.Return(value):
                    self.result |= self._of(value)
                case ast.If(_, body, orelse):
                    before = dict(self._names)
                    self._run(body)
                    after, self._names = self._names, before
                    self._run(orelse)
                    for name, found in () if _leaves(body) else after.items():
                        self._names[name] = found | self._names.get(name, _NOTHING)
                case ast.For(target, source, body):
                    self._loop(target, source, functools.partial(self._run, body))
                case ast.While(_, body):
                    self._loop(None, None, functools.partial(self._run, body))
                case ast.FunctionDef() | ast.ClassDef() | ast.Raise() | ast.Assert():
                    pass
                case ast.expr():
                    self._of(node)
                case _:
                    self._run(ast.iter_child_nodes(node))

    def _loop(self, target: Any, source: Any, body: Callable[[], None]) -> None:
        """Run a body for each layer in a collection, or else twice, to see what it feeds itself."""
        over = self._of(source)
        parts = [_Value(over.products, (part,)) for t in over.things for part in _parts(t)]
        self._flow.loops += not parts
        for part in parts or [_Value(over.products)] * (1 + (self._flow.loops <= _MOST_LOOPS)):
            self._assign(target, part)
            body()
        self._flow.loops -= not parts

    def _assign(self, target: Any, value: _Value) -> None:
        match target:
            case ast.Name(name):
                self._names[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, value)
            case ast.Subscript(ast.Name(name)) | ast.Attribute(ast.Name(name)):
                if not (held := self._names.get(name, _NOTHING)).things:
                    self._names[name] = held | value

    def _of(self, node: Any) -> _Value:
        match node:
            case None | ast.Constant() | ast.Compare():
                return _NOTHING
            case ast.Name(name):
                return self._names.get(name, _NOTHING)
            case ast.Attribute(owner, name):
                found = self._of(owner)
                things = [part for thing in found.things for part in _member(thing, name)]
                return _Value(frozenset() if name in _NO_VALUES else found.products, (*things,))
            case ast.Subscript(owner, index):
                found = self._of(owner)
                things = [part for thing in found.things for part in _items(thing, index)]
                return _Value(found.products, (*things,))
            case ast.BinOp(left, op, right):
                first, second = self._of(left), self._of(right)
                if isinstance(op, ast.MatMult):
                    return self._flow.multiply(first | second, _Product(self._module, node))
                if isinstance(op, ast.Add) and first.products and second.products:
                    self._flow.added |= first.products | second.products
                return _Value(first.products | second.products)
            case ast.Call(ast.Name("getattr"), [owner, name, *_]):
                found, pattern = self._of(owner), _glob(name)
                holders = [thing for thing in found.things if isinstance(thing, nn.Module)]
                parts = [
                    p for h in holders for n, p in h.named_children() if fnmatchcase(n, pattern)
                ]
                return _Value(found.products, (*parts,))
            case ast.Tuple(items) | ast.List(items):
                found = _union(map(self._of, items))
                return _Value(found.products, ([*found.things],) if found.things else ())
            case ast.Call():
                return self._call(node)
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                results: list[_Value] = []
                inner = node.value if isinstance(node, ast.DictComp) else node.elt
                loop = node.generators[0]
                self._loop(loop.target, loop.iter, lambda: results.append(self._of(inner)))
                return _union(results)
            case ast.NamedExpr(target, value):
                self._assign(target, found := self._of(value))
                return found
        return _union(map(self._of, ast.iter_child_nodes(node)))

    def _call(self, node: ast.Call) -> _Value:
        callee, flow = self._callee(node.func), self._flow
        given = _union(self._of(argument) for argument in (*node.args, *node.keywords))
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if called := [thing for thing in callee.things if _is_callable(thing)]:
            return _union([flow.call(thing, given) for thing in called])
        if name in _NO_VALUES or name.endswith("_like") or name.startswith("new_"):
            return _NOTHING
        given |= callee
        if name in ("append", "extend", "update") and isinstance(node.func, ast.Attribute):
            self._assign(ast.Subscript(node.func.value, node.func), given)
        elif "checkpoint" in name.lower() and given.things:
            return _union([flow.call(t, given) for t in given.things if _is_callable(t)] or [given])
        elif any(word in name for word in _INNER):
            return flow.multiply(given, None)
        elif default_entry(canonical(name)).kind is Kind.PRODUCT:
            return flow.multiply(given, _Product(self._module, node))
        return given

    def _callee(self, node: ast.expr) -> _Value:
        match node:
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                found = [vars(kind).get(name) for kind in type(self._module).__mro__]
                later = found[found.index(self._function) + 1 :] if self._function in found else []
                methods = [MethodType(f, self._module) for f in later if inspect.isfunction(f)]
                return _Value(things=(*methods[:1],))
        return self._of(node)


@functools.lru_cache(maxsize=1024)
def _parsed(code: CodeType | None) -> ast.FunctionDef | None:
    try:
        # An indented method parses as the body of a block, whatever its strings hold.
        source = inspect.getsource(code)  # type: ignore[arg-type]
        block = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError, TypeError):
        return None
    found = next((node for node in ast.walk(block) if isinstance(node, ast.FunctionDef)), None)
    return found if found and code and found.name == code.co_name else None


def _forward_of(module: nn.Module) -> Any:
    return inspect.getattr_static(type(module), "forward")


def _may_multiply(module: nn.Module) -> bool:
    """Most of PyTorch's own layers have no matrix, and so are not worth reading."""
    if not type(module).__module__.startswith("torch.nn.") or next(module.children(), None):
        return True
    return any(nn.parameter.is_lazy(w) or w.ndim > 1 for w in module.parameters())


def _member(thing: Any, name: str) -> list[Any]:
    """Look an attribute up without running a property."""
    if not isinstance(thing, nn.Module):
        return []
    if (part := torch_modules.children_of(thing).get(name)) is not None:
        return [part]
    if name in ("items", "values", "children"):
        return [[*thing.children()]]
    # `Module`'s own methods, such as `to`, compute nothing.
    is_own = name == "forward" or not hasattr(nn.Module, name)
    method = inspect.getattr_static(type(thing), name, None)
    return [MethodType(method, thing)] if is_own and inspect.isfunction(method) else []


def _items(thing: Any, index: ast.expr) -> list[Any]:
    """Return the parts that a subscript may give. A slice gives one collection."""
    parts = _parts(thing)
    with contextlib.suppress(ValueError, TypeError, LookupError):
        if not isinstance(index, ast.Slice):
            return [(thing if isinstance(thing, nn.ModuleDict) else parts)[ast.literal_eval(index)]]
        ends: Any = index.lower, index.upper, index.step
        return [parts[slice(*(end and ast.literal_eval(end) for end in ends))]]
    return [parts] if isinstance(index, ast.Slice) else parts


def _glob(name: ast.expr) -> str:
    """Return a pattern for the strings that an expression may give."""
    if isinstance(name, ast.JoinedStr):
        return "".join(map(_glob, name.values))
    return str(name.value) if isinstance(name, ast.Constant) else "*"


def _parts(thing: Any) -> list[Any]:
    if not isinstance(thing, _COLLECTIONS):
        return []
    return [*thing.values()] if isinstance(thing, nn.ModuleDict) else [*thing]


def _is_callable(thing: Any) -> bool:
    return isinstance(thing, nn.Module | MethodType)


def _leaves(body: list[ast.stmt]) -> bool:
    return isinstance(body[-1], ast.Return | ast.Raise)


def _union(values: Iterable[_Value]) -> _Value:
    return functools.reduce(_Value.__or__, values, _NOTHING)
