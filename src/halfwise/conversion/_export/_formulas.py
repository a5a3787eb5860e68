"""The formulas in a `.pt2` file. PyTorch evaluates them as Python, so only arithmetic may pass.

A size is in SymPy's `srepr` form, such as `Add(Symbol('s0', integer=True), Integer(1))`. A guard
is Python, such as `L['x'].size()[0] % 2 == 0`.
"""

import ast
import re
from collections.abc import Callable

from halfwise.conversion._export import _cost
from halfwise.conversion._export._cost import Cost, TooCostly
from halfwise.conversion._export._entries import quoted

_LONGEST, _DEEPEST, _MOST_COMPARED = 100_000, 100, 64
SYMBOL = re.compile(r"[a-z]{1,4}[0-9]{1,6}|int_oo")
_SREPR = re.compile(r"[\w(), '.=+-]+", re.ASCII)
_DECIMAL = re.compile(r"-?[0-9]{1,30}\.?[0-9]{0,30}(e[+-]?[0-9]{1,3})?")
_ASSUMPTIONS = {"integer", "real", "positive", "nonnegative", "negative", "nonpositive", "finite"}
_REAL = "sqrt cos cosh sin sinh tan tanh asin acos atan exp log asinh"


def table(**names: str) -> dict[str, str]:
    """Return how each function's result grows, given the functions for each kind of growth."""
    return {name: kind for kind, words in names.items() for name in words.split()}


_SIZE_FUNCTIONS = table(
    sum="Add",
    product="Mul",
    power="Pow PowByNatural",
    logarithm="OpaqueUnaryFn_log2",
    decimals="RoundDecimal",
    float="FloatPow FloatTrueDiv IntTrueDiv " + re.sub(r"\w+", r"OpaqueUnaryFn_\g<0>", _REAL),
    whole="CeilToInt FloorToInt TruncToInt RoundToInt floor ceiling",
    bounded="""FloorDiv CleanDiv CeilDiv Mod PythonMod ModularIndexing Max Min Abs Where Identity
        ToFloat TruncToFloat IsNonOverlappingAndDenseIndicator Piecewise ExprCondPair And Or Not
        Equality Unequality LessThan StrictLessThan GreaterThan StrictGreaterThan
        BitwiseFn_bitwise_and BitwiseFn_bitwise_or BitwiseFn_bitwise_xor""",
)
_SIZE_CONSTANTS = {"true", "false", "True", "False", "oo", "int_oo", "nan"}
_GUARD_FUNCTIONS = table(
    logarithm="math.log2",
    decimals="round",
    float="torch._sym_sqrt " + re.sub(r"\w+", r"math.\g<0>", _REAL),
    whole="math.floor math.ceil math.trunc math.isnan torch.sym_int",
    bounded="""abs max min torch.sym_max torch.sym_min torch.sym_float torch.sym_ite torch.sym_not
        IsNonOverlappingAndDenseIndicator cast_symbool_to_symint_guardless""",
)
_GUARD_OPERATORS = table(
    sum="Add Sub",
    product="Mult",
    power="Pow",
    shift="LShift",
    float="Div",
    bounded="FloorDiv Mod RShift BitAnd BitOr BitXor",
)


class _NotArithmetic(Exception):
    pass


def size(text: str) -> Cost:
    """Return what a size expression costs, or raise if it may not be evaluated."""
    if not _SREPR.fullmatch(text):
        raise ValueError(f"its size expression {quoted(text)} is not plain arithmetic.")
    tree, cost = _checked(text, "size expression", _size)
    if _compared(tree, text) > _MOST_COMPARED:
        raise ValueError(f"its size expression {quoted(text)} is too large to work out.")
    return cost


def guard(text: str) -> str:
    """Return a guard without comments or line breaks, or raise if it may not be evaluated."""
    return ast.unparse(_checked(text, "guard", _guard)[0])


def is_plain_key(key: object) -> bool:
    """PyTorch pastes an input's key into a quoted message, which a quote in the key would end."""
    return not isinstance(key, str) or not {'"', "'"} & set(key)


def _checked(text: str, what: str, cost: Callable[[ast.expr, int], Cost]) -> tuple[ast.expr, Cost]:
    try:
        if len(text) > _LONGEST:
            raise TooCostly
        tree = ast.parse(text, mode="eval").body
        return tree, cost(tree, 0)
    except (_NotArithmetic, SyntaxError, ValueError):
        raise ValueError(f"its {what} {quoted(text)} is not plain arithmetic.") from None
    except (TooCostly, MemoryError, RecursionError):  # The parser has limits on depth too.
        raise ValueError(f"its {what} {quoted(text)} is too large to work out.") from None


def _size(node: ast.expr, depth: int) -> Cost:
    if depth > _DEEPEST:
        raise TooCostly
    match node:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], assumptions):
            if SYMBOL.fullmatch(name) and all(map(_is_assumption, assumptions)):
                return _cost.SIZE
        case ast.Call(ast.Name("Integer" | "Rational"), numbers, []):
            return _cost.of_step("product", [*map(_integer, numbers)])
        case ast.Call(
            ast.Name("Float"),
            [ast.Constant(str(digits))],
            [ast.keyword("precision", ast.Constant(int(precision)))],
        ):
            # SymPy's floats do not overflow, so a power of one costs what a whole number's does.
            if _DECIMAL.fullmatch(digits) and precision <= 128:
                return _cost.of_number(float(digits))._replace(is_float=False)
        case ast.Call(ast.Name("PowByNatural"), [base, exponent], []) if _is_integer(base):
            _size(base, depth + 1), _size(exponent, depth + 1)
            return Cost(64, degree=1)  # PyTorch stops at the largest int64.
        # The second form is how a program that was loaded saves a function that SymPy lacks.
        case ast.Call(
            ast.Name(name) | ast.Call(ast.Name("Function"), [ast.Constant(str(name))], []),
            parts,
            [],
        ) if name in _SIZE_FUNCTIONS:
            if _SIZE_FUNCTIONS[name] in ("power", "decimals") and not all(
                map(_is_integer, parts[1:])
            ):
                raise TooCostly
            costs = [_size(part, depth + 1)._replace(is_float=False) for part in parts]
            return _cost.check_expansion(_cost.of_step(_SIZE_FUNCTIONS[name], costs))
        case ast.UnaryOp(ast.USub(), ast.Name("oo" | "int_oo")):
            return Cost(0)
        case ast.Name() | ast.Constant() if ast.unparse(node) in _SIZE_CONSTANTS:
            return Cost(0)
    raise _NotArithmetic


def _compared(tree: ast.expr, text: str) -> int:
    """Count the different values that are compared. SymPy tries each pair, and each branch."""
    counts = {}
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("Max" | "Min" | "And" | "Or" | "Piecewise" as name), parts):
                count = sum(not _is_integer(part) for part in parts)
                weight = 6 if name == "Piecewise" else 1
                counts[text[node.col_offset : node.end_col_offset]] = count * weight
    return sum(counts.values())


def _is_integer(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Integer"


def _is_assumption(keyword: ast.keyword) -> bool:
    return keyword.arg in _ASSUMPTIONS and ast.unparse(keyword.value) in ("True", "False")


def _integer(node: ast.expr) -> Cost:
    match node:
        case ast.Constant(int(number)) | ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return _cost.of_number(number)
    raise _NotArithmetic


def _guard(node: ast.expr, depth: int) -> Cost:
    if depth > 2 * _DEEPEST:  # Here a sum is as deep as it is long.
        raise TooCostly
    match node:
        case ast.Constant(int(number) | float(number)):
            return _cost.of_number(number)
        case ast.Name("inf") | ast.Attribute(ast.Name("math"), "inf" | "nan"):
            return Cost(0, is_float=True)
        case ast.Subscript(
            ast.Call(ast.Attribute(source, "size" | "stride"), [], []), ast.Constant(int())
        ) | ast.Call(ast.Attribute(source, "storage_offset"), [], []):
            return _input(source)
        case ast.UnaryOp(_, part):
            return _guard(part, depth + 1)
        case ast.BinOp(left, op, right) if type(op).__name__ in _GUARD_OPERATORS:
            kind, parts = _GUARD_OPERATORS[type(op).__name__], [left, right]
        case ast.BoolOp(_, parts):
            kind = "bounded"
        case ast.Compare(left, _, others):
            kind, parts = "whole", [left, *others]
        case ast.IfExp(test, body, other):
            kind, parts = "bounded", [test, body, other]
        case ast.Call(ast.Name() | ast.Attribute(ast.Name()) as function, parts, []):
            if not (kind := _GUARD_FUNCTIONS.get(ast.unparse(function), "")):
                raise _NotArithmetic
        case _:
            return _input(node)
    # A guard is worked out with numbers, and never expanded.
    costs = [_guard(part, depth + 1)._replace(terms=1) for part in parts]
    return _cost.of_step(kind, costs)


def _input(node: ast.expr) -> Cost:
    """Accept the path to one input, such as `L['batch']['ids']` or `L['pair'].left`."""
    match node:
        case ast.Subscript(inner, key) if is_plain_key(_key(key)):
            return _cost.SIZE if ast.unparse(inner) == "L" else _input(inner)
        case ast.Attribute(inner, name) if not name.startswith("__"):
            return _input(inner)
    raise _NotArithmetic


def _key(node: ast.expr) -> object:
    match node:
        case ast.Constant(None | int() | float() | str() as key):
            return key
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
            return -number
    raise _NotArithmetic
