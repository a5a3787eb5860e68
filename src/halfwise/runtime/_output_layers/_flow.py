"""Following the results of products through a model's source."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from halfwise.runtime import _peft
from halfwise.runtime._output_layers._source import (
    forward_function,
    glob,
    has_product,
    is_loss,
    is_product,
    items_of,
    leaves,
    may_multiply,
    member,
    name_of,
    outer_name,
    parsed,
    parts_of,
    unwrapped,
    unzipped,
)
from halfwise.runtime._output_layers._values import NOTHING, Arguments, Product, Value, bound, union

# These multiply too, but a rounding at their end is not the one that matters.
_INNER = ("attention", "lstm", "gru", "rnn")
_NO_VALUES = ("shape", "size", "dtype", "device", "ndim", "dim", "numel")
# These call the function that they are given, as every kind of checkpoint does.
_CALLERS = ("map", "tree_map", "reduce")
# Loops that are nested deeper than this are read once.
_MOST_LOOPS = 3


@dataclass(eq=False)
class _Local:
    """A function that is defined inside another."""

    tree: ast.FunctionDef | ast.Lambda
    frame: "_Frame"


class Flow:
    """Follows the results of products through a model."""

    def __init__(self) -> None:
        self.multiplied: set[Product] = set()
        self.added: set[Product] = set()  # to what was computed from them
        self.streams: set[Product] = set()  # multiplied after that, as a residual stream is
        self.stored: dict[tuple[int, str], Value] = {}  # in attributes, by their owner's id
        self.running: list[tuple[nn.Module, Any]] = []
        self.loops = 0

    def call(self, thing: Any, given: Value = NOTHING, each: Arguments | None = None) -> Value:
        """Return what a module or a function gives.

        Every argument has the products of all of them. It has their things too, without `each`.
        """
        if isinstance(thing, nn.DataParallel | nn.parallel.DistributedDataParallel):
            thing = thing.module
        if isinstance(thing, nn.Module):
            thing = _peft.unwrapped(thing)
            module, function = thing, forward_function(thing)
        elif isinstance(thing, MethodType):
            module, function = thing.__self__, thing.__func__
        else:
            module, function = self.running[-1][0], thing
        is_method = function is not thing
        key = module, function.tree if isinstance(function, _Local) else function
        if key in self.running or (is_method and not may_multiply(module)):
            return Value(given.products)
        self.running.append(key)
        try:
            if (tree := _tree_of(function)) is None:
                return self._guess(module, given) if is_method else Value(given.products)
            names = bound(tree.args, given, each, module if is_method else None)
            return _Frame(self, module, function, names).read(tree)
        finally:
            self.running.pop()

    def product(self, node: ast.AST) -> Product:
        """Only `forward` brings a module's rule in, so another method's product is its caller's."""
        homes = [m for m, function in self.running if function is forward_function(m)]
        return Product(homes[-1], node)

    def multiply(self, given: Value, product: Product | None) -> Value:
        # What a loss multiplies, as a detector's does to match its boxes, is still an output.
        if not any(is_loss(module) for module, _ in self.running):
            self.multiplied |= given.products
            self.streams |= given.products & self.added
        return Value(frozenset([product] if product else ()))

    def _guess(self, module: nn.Module, given: Value) -> Value:
        """With no source, take the parts to run in the order that they were added."""
        for part in module.children():
            is_list = isinstance(part, nn.ModuleList | nn.ModuleDict)
            given = self._guess(part, given) if is_list else self.call(part, given)
        is_layer = next(module.children(), None) is None
        return self.multiply(given, Product(module, None)) if is_layer else given


class _Frame:
    """One call of a function."""

    def __init__(self, flow: Flow, module: nn.Module, function: Any, names: dict[str, Value]):
        if isinstance(function, _Local):
            names, function = function.frame._names | names, function.frame._function
        self._flow, self._module = flow, module
        self._function: Any = function
        self._names: dict[str, Value] = names
        self.result = NOTHING

    def read(self, tree: ast.FunctionDef | ast.Lambda) -> Value:
        self._run([ast.Return(tree.body)] if isinstance(tree, ast.Lambda) else tree.body)
        return self.result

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
                    self._branches([body, orelse])
                case ast.Match(_, cases):
                    self._branches([case.body for case in cases])
                case ast.Try(body, handlers, orelse, finalbody):
                    self._branches([body + orelse, *(handler.body for handler in handlers)])
                    self._run(finalbody)
                case ast.For(target, source, body):
                    self._loop(target, source, functools.partial(self._run, body))
                case ast.While(_, body):
                    self._loop(None, None, functools.partial(self._run, body))
                case ast.FunctionDef(name):
                    self._names[name] = Value(things=(_Local(node, self),))
                case ast.ClassDef() | ast.Raise() | ast.Assert():
                    pass
                case ast.expr():
                    self._of(node)
                case _:
                    self._run(ast.iter_child_nodes(node))

    def _branches(self, bodies: list[list[ast.stmt]]) -> None:
        before, after = self._names, dict[str, Value]()
        for body in bodies:
            self._names = dict(before)
            self._run(body)
            for name, found in () if leaves(body) else self._names.items():
                after[name] = found if after.get(name, found) is found else found | after[name]
        self._names = after or before

    def _loop(self, target: Any, source: Any, body: Callable[[], None]) -> None:
        """Run a body for each layer in a collection, or else twice, to see what it feeds itself."""
        columns = []
        for name, node in unzipped(target, source):
            over = self._of(node)
            parts = [part for thing in over.things for part in parts_of(thing)]
            columns.append((name, over.products, parts))
        count = min((len(parts) for *_, parts in columns if parts), default=0)
        self._flow.loops += not count
        for step in range(count or 1 + (self._flow.loops <= _MOST_LOOPS)):
            for name, products, parts in columns:
                self._assign(name, Value(products, (*parts[step : step + 1],)))
            body()
        self._flow.loops -= not count

    def _assign(self, target: Any, value: Value) -> None:
        match target:
            case ast.Name(name):
                self._names[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, value)
            case ast.Attribute(owner, name) if things := self._of(owner).things:
                self._flow.stored |= {(id(thing), name): value for thing in things}
            case ast.Subscript(ast.Name(name)) | ast.Attribute(ast.Name(name)):
                self._names[name] = self._names.get(name, NOTHING) | Value(value.products)

    def _of(self, node: Any) -> Value:
        match node:
            case None | ast.Constant() | ast.Compare():
                return NOTHING
            case ast.Name(name):
                if name in self._names:
                    return self._names[name]
                return Value(things=(*outer_name(unwrapped(self._function), name),))
            case ast.Lambda():
                return Value(things=(_Local(node, self),))
            case ast.Attribute(owner, name):
                found = self._of(owner)
                own = Value(frozenset() if name in _NO_VALUES else found.products)
                return union([own, *(self._attribute(thing, name) for thing in found.things)])
            case ast.Subscript(owner, index):
                found = self._of(owner)
                things = [part for thing in found.things for part in items_of(thing, index)]
                return Value(found.products, (*things,))
            case ast.BinOp(left, op, right):
                first, second = self._of(left), self._of(right)
                if isinstance(op, ast.MatMult):
                    return self._flow.multiply(first | second, self._flow.product(node))
                if isinstance(op, ast.Add) and first.products and second.products:
                    self._flow.added |= (first.products | second.products) & self._flow.multiplied
                return Value(first.products | second.products)
            case ast.Call(ast.Name("reversed"), [source]):
                found = self._of(source)
                return Value(found.products, (*(parts_of(t)[::-1] for t in found.things),))
            case ast.Call(ast.Name("getattr"), [owner, name, *_]) | ast.Call(
                ast.Attribute(owner, "get_submodule"), [name]
            ):
                found, pattern = self._of(owner), glob(name)
                holders = [thing for thing in found.things if isinstance(thing, nn.Module)]
                parts = [
                    p for h in holders for n, p in h.named_children() if fnmatchcase(n, pattern)
                ]
                return Value(found.products, (*parts,))
            case ast.Tuple(items) | ast.List(items):
                found = union(map(self._of, items))
                return Value(found.products, ([*found.things],) if found.things else ())
            case ast.Call():
                return self._call(node)
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                results: list[Value] = []
                inner = node.value if isinstance(node, ast.DictComp) else node.elt
                loop = node.generators[0]
                self._loop(loop.target, loop.iter, lambda: results.append(self._of(inner)))
                return union(results)
            case ast.NamedExpr(target, value):
                self._assign(target, found := self._of(value))
                return found
        return union(map(self._of, ast.iter_child_nodes(node)))

    def _attribute(self, thing: Any, name: str) -> Value:
        found = member(thing, name)
        if found and isinstance(found[0], property):
            return self._flow.call(MethodType(found[0].fget, thing))  # type: ignore[arg-type]
        return Value(things=(*found,)) | self._flow.stored.get((id(thing), name), NOTHING)

    def _call(self, node: ast.Call) -> Value:
        callee, flow, name = self._callee(node.func), self._flow, name_of(node)
        each: Arguments = dict(enumerate(map(self._of, node.args)))
        each |= {word.arg or f"**{n}": self._of(word) for n, word in enumerate(node.keywords)}
        given = union(each.values())
        if called := [thing for thing in callee.things if _is_followed(thing, name, given)]:
            is_starred = any(isinstance(argument, ast.Starred) for argument in node.args)
            return union([flow.call(t, given, None if is_starred else each) for t in called])
        if name in _NO_VALUES or name.endswith("_like") or name.startswith("new_"):
            return NOTHING
        # An object or a function that is not read is no part of what it returns.
        given |= Value(callee.products, (*filter(parts_of, callee.things),))
        if name in ("append", "extend", "update") and isinstance(node.func, ast.Attribute):
            self._assign(ast.Subscript(node.func.value, node.func), given)
        elif "checkpoint" in name.lower() or name in _CALLERS:
            functions = [thing for thing in given.things if _is_followed(thing, "", given)]
            things = [p for t in given.things if t not in functions for p in parts_of(t) or [t]]
            rest = Value(given.products, (*things,))
            return union([flow.call(function, rest) for function in functions] or [given])
        elif any(word in name for word in _INNER):
            return flow.multiply(given, None)
        elif is_product(name):
            return flow.multiply(given, self._flow.product(node))
        return given

    def _callee(self, node: ast.expr) -> Value:
        match node:
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                found = [vars(kind).get(name) for kind in type(self._module).__mro__]
                later = found[found.index(self._function) + 1 :] if self._function in found else []
                methods = [MethodType(f, self._module) for f in later if inspect.isfunction(f)]
                return Value(things=(*methods[:1],))
        return self._of(node)


def _tree_of(function: Any) -> ast.FunctionDef | ast.Lambda | None:
    if isinstance(function, _Local):
        return function.tree
    code = getattr(unwrapped(function), "__code__", None)
    return None if function is nn.Module.forward else parsed(code)


def _is_followed(thing: Any, name: str, given: Value) -> bool:
    """A plain function is worth reading if it multiplies, or if it is handed layers."""
    if not isinstance(thing, FunctionType):
        return isinstance(thing, nn.Module | MethodType | _Local)
    is_known = is_product(name) or "checkpoint" in name or any(word in name for word in _INNER)
    tree = None if is_known else _tree_of(thing)
    has_layers = any(isinstance(t, nn.Module | MethodType) or parts_of(t) for t in given.things)
    return tree is not None and (has_layers or has_product(tree))
