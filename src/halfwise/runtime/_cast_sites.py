"""Telling a cast that asks for float32 from one that only matches another tensor's type.

In a float32 model, `w.to(x.dtype)` and `w.to(torch.float32)` are the same call, and only the second
says that precision matters. So this reads the instructions of the code that makes the call.
"""

import dis
import functools
import itertools
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwise.policy import Args, Kwargs

CASTS = frozenset({Tensor.float, Tensor.to, Tensor.type})
_FLOAT32 = frozenset({"float32", "float", "FloatTensor"})
_TENSOR_TYPES = ("torch.FloatTensor", "torch.cuda.FloatTensor")


class CastSite(NamedTuple):
    is_explicit: bool
    is_stored: bool  # Whether the result goes straight into a variable.


def names_float32(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> bool:
    """Tell whether a call of one of `CASTS` is given float32 as a type, and not by a tensor."""
    if func is Tensor.float:
        return True
    for value in (*args[1:], *kwargs.values()) if kwargs else args[1:]:
        if value is torch.float32:
            return True
        if func is Tensor.type:
            name = f"{value.__module__}.{value.__name__}" if isinstance(value, type) else value
            return isinstance(name, str) and name in _TENSOR_TYPES
    return False


@functools.lru_cache(maxsize=4096)
def cast_site(func: Callable[..., Any], code: CodeType, offset: int) -> CastSite:
    """Describe the cast to float32 that the instruction at `offset` calls."""
    steps = [*dis.get_instructions(code)]
    # In Python 3.11, the instruction before a call's own may be the one that makes it.
    call = [step for step in steps if step.offset <= offset][-1]
    is_stored = _is_stored(steps[steps.index(call) + 1 + (call.opname == "PRECALL") :])
    attributes, variables = set[str](), set[str]()
    for step, following in reversed([*itertools.pairwise(steps)]):
        if step.offset > offset:
            continue
        if _is_attribute(step) and step.argval == func.__name__:
            break
        if _is_attribute(step):
            attributes.add(step.argval)
        elif not _is_attribute(following):
            variables |= _variables(step)
    if func is Tensor.float or attributes & _FLOAT32 or variables & _set_to_float32(steps):
        return CastSite(True, is_stored)
    # Any other variable may hold a tensor's type, if its function reads one.
    follows = "dtype" in attributes or (variables and "dtype" in code.co_names)
    return CastSite(not follows, is_stored)


def _is_stored(after: list[dis.Instruction]) -> bool:
    """Follow the stack until the call's result is used, or its statement starts to assign."""
    above = 0
    for step in after:
        if step.opname.startswith(("STORE_", "SWAP")):
            return True
        is_used = _is_attribute(step) and not above
        above += dis.stack_effect(step.opcode, step.arg)
        if is_used or above <= 0:
            break
    return False


def _is_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _variables(step: dis.Instruction) -> set[str]:
    """Return the local names that an instruction reads or writes. Some join two of those."""
    if "_FAST" not in step.opname and "_DEREF" not in step.opname:
        return set()
    return {*step.argval} if isinstance(step.argval, tuple) else {step.argval}


def _set_to_float32(steps: list[dis.Instruction]) -> set[str]:
    """Return the variables that get float32, directly or as one side of a conditional."""
    by_offset, found = {step.offset: step for step in steps}, set[str]()
    for step, after in itertools.pairwise(steps):
        after = by_offset[after.argval] if after.opname == "JUMP_FORWARD" else after
        if _is_attribute(step) and step.argval in _FLOAT32 and after.opname.startswith("STORE_"):
            found |= _variables(after)
    return found
