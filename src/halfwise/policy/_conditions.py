"""Rules that depend on an argument of the call."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from halfwise.policy._arguments import Args, Kwargs, argument
from halfwise.policy._choices import RULES, choose

Scalar = bool | int | float | str


@dataclasses.dataclass(frozen=True, init=False)
class When:
    """Give an op `rule` when its `argument` is one of `values`.

    `Policy(ops={"interpolate": When("mode", ["nearest"], "follow")})` leaves the other modes
    under their usual rule. The argument may be passed by position, by name, or left at its default.
    """

    __module__ = "halfwise.policy"

    argument: str
    values: tuple[Scalar, ...]
    rule: str

    def __init__(self, argument: str, values: Iterable[Scalar] | Scalar, rule: str) -> None:
        if not isinstance(argument, str):
            raise TypeError(f"A condition's argument must be a name, not {argument!r}.")
        many = isinstance(values, Iterable) and not isinstance(values, str)
        listed = tuple(values) if many else (values,)  # type: ignore[arg-type]
        if not listed or not all(isinstance(value, Scalar) for value in listed):
            raise ValueError(
                f"The values for {argument!r} must be one or more strings, numbers or booleans, "
                f"not {values!r}."
            )
        object.__setattr__(self, "argument", argument.strip())
        object.__setattr__(self, "values", listed)
        object.__setattr__(self, "rule", choose("rule", rule, RULES))


def holds(condition: When, op: str, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> bool:
    """Tell whether a call of `func`, which spells `op`, meets the condition."""
    value = argument(op, func, args, kwargs, condition.argument)
    return isinstance(value, Scalar) and value in condition.values
