"""Telling an audit which op, under which policy, the ATen calls that it sees belong to."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from halfwise._compat import torch_autograd
from halfwise.ops import Handler, Op
from halfwise.policy import Args, Kwargs, Policy

_KEY = "halfwise_observer"


class RunningOp(threading.local):
    """The op that a policy is running on this thread. Outside one, its name is empty."""

    name = ""
    policy: Policy | None = None


running_op = RunningOp()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Keep `running_op` up to date, on this thread and in its backward passes."""
    before = torch_autograd.stashed(_KEY)
    try:
        torch_autograd.stash(_KEY, True)
        yield
    finally:
        torch_autograd.stash(_KEY, before)


def is_watched() -> bool:
    return torch_autograd.is_stashed(_KEY) and torch_autograd.stashed(_KEY) is not None


def announcing(op: Op, handler: Handler) -> Handler:
    def announce(args: Args, kwargs: Kwargs, mode: Any) -> Any:
        before = running_op.name, running_op.policy
        try:
            running_op.name, running_op.policy = op.name, mode.scope.rules.policy
            return handler(args, kwargs, mode)
        finally:
            running_op.name, running_op.policy = before

    return announce
