"""Stopping a run that is too slow to wait for."""

import time
from typing import Any

from halfwise._compat import torch_dispatch


class TooSlow(BaseException):
    """It is no `Exception`, so that the model does not catch it."""


class Allowance(torch_dispatch.DispatchMode):
    """The time that the blocks under it may take in all. An op that begins later raises."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self._spent = seconds, 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._spent > self.seconds:
            raise TooSlow(f"was too slow to measure, and was stopped after {self._spent:.0f} s")
        started = time.perf_counter()
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._spent += time.perf_counter() - started
