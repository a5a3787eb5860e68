"""Telling an audit which op, under which policy, the ATen calls that it sees belong to."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from halfwise import _torch
from halfwise.ops._handlers import Handler
from halfwise.ops._op import Op
from halfwise.policy import Policy
from halfwise.policy._arguments import Args, Kwargs

_KEY = "halfwise_observer"


class RunningOp(threading.local):
    """The op that a policy is running on this thread. Outside one, its name is empty."""

    name = ""
    policy: Policy | None = None


running_op = RunningOp()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Keep `running_op` up to date, on this thread and in its backward passes."""
    before = _torch.stashed(_KEY)
    try:
        _torch.stash(_KEY, True)
        yield
    finally:
        _torch.stash(_KEY, before)


def is_watched() -> bool:
    return _torch.is_stashed(_KEY) and _torch.stashed(_KEY) is not None


def announcing(op: Op, handler: Handler) -> Handler:
    def announce(args: Args, kwargs: Kwargs, mode: Any) -> Any:
        before = running_op.name, running_op.policy
        try:
            running_op.name, running_op.policy = op.name, mode.scope.rules.policy
            return handler(args, kwargs, mode)
        finally:
            running_op.name, running_op.policy = before

    return announce
