"""`hw.audit`."""

import contextlib
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import final

import torch
from torch import nn

from halfwise._compat import torch_dispatch
from halfwise._core import first_line, type_name
from halfwise.diagnosis import _fixes
from halfwise.diagnosis._findings import Summary
from halfwise.diagnosis._report import Report
from halfwise.diagnosis._steps import Steps
from halfwise.diagnosis._watch import Watch
from halfwise.policy import PolicyLike, as_policy
from halfwise.runtime import watching_ops


@final
class audit:
    """Watch any PyTorch code, and find the ops at which half precision harms its results.

    Every op in forward, backward, double backward and the optimizer's step runs again in a wider
    type. The run's own results and random numbers do not change.

    Args:
        model: modules are named by their paths in it; by default, in the outermost that runs.
        target: `"float16"` or `"bfloat16"`, to forecast that type from a run in float32.

    Returns:
        A context manager, whose `with` block gets a `Report`.

    Example:
        >>> with hw.audit(model) as report:
        ...     loss_of(model(x)).backward()
        >>> print(report)
    """

    __module__ = "halfwise"

    def __init__(self, model: nn.Module | None = None, *, target: PolicyLike | None = None) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"audit takes an nn.Module, or nothing, not {type(model).__name__}.")
        self._model, self._target = model, None if target is None else as_policy(target).dtype
        if self._target == torch.float32:
            raise ValueError(
                "target must be float16 or bfloat16. Leave it out to audit a run as it is."
            )
        self._on_step: Callable[[int], None] | None = None
        self._running: tuple[contextlib.ExitStack, _Run] | None = None

    def __enter__(self) -> Report:
        if self._running:
            raise RuntimeError("This audit is already running. Call hw.audit again for another.")
        watch = Watch(self._model, self._target, Steps(self._on_step))
        with contextlib.ExitStack() as stack:
            stack.enter_context(watch.hooked())
            stack.enter_context(watching_ops())
            stack.enter_context(watch)
            self._running = stack.pop_all(), _Run(watch, self._target)
        return Report(self._running[1].summary)

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        assert self._running
        (stack, run), self._running = self._running, None
        stack.close()
        run.finish(error)


class _Run:
    """Holds the watch while it runs, and afterwards only its summary."""

    def __init__(self, watch: Watch, target: torch.dtype | None) -> None:
        self._state: Watch | Summary = watch
        self._target = target

    def summary(self, failure: str | None = None) -> Summary:
        if isinstance(watch := self._state, Summary):
            return watch
        inspector = watch.inspector
        with torch_dispatch.without_dispatch_modes(), torch_dispatch.without_modes():
            inspector.follower.tie_loose_ends()
            layers = inspector.layers.layers()
        findings, probes = watch.ledger.findings(inspector.layers.largest_gradient)
        dtype = self._target or max(
            inspector.halves, key=inspector.halves.__getitem__, default=None
        )
        return Summary(
            findings,
            layers,
            type_name(dtype) if dtype else None,
            self._target is not None,
            watch.steps.count,
            watch.ops,
            tuple(_notes(watch, dtype, probes)),
            failure,
            _fixes.merged(dtype, [watch.sites.policy, *(f.policy for f in findings)])
            if dtype
            else None,
        )

    def finish(self, error: BaseException | None) -> None:
        watch = self._state
        assert isinstance(watch, Watch)
        watch.note_failure(error)
        is_failure = isinstance(error, Exception)
        failure = f"{type(error).__name__}: {first_line(error)}" if error and is_failure else None
        self._state = self.summary(failure)
        watch.inspector.records.clear()
        watch.inspector.unrounded.twins.clear()


def _notes(watch: Watch, dtype: torch.dtype | None, probes: int) -> Iterator[str]:
    if not watch.ops:
        yield "No PyTorch op ran. Those on other threads, or in other processes, are not seen."
    elif dtype is None:
        yield 'Nothing ran in half precision. To forecast it, give a target: target="float16".'
    if probes:
        yield "Gradients overflowed while a dynamic loss scale was too high, which is harmless."
    for name, why in list(watch.unchecked.items())[:5]:
        yield f"{name} could not be checked: {why}"
