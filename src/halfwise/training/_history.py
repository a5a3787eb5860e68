"""What became of each step, read from the device without waiting for it."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor

from halfwise._compat.torch_distributed import is_running
from halfwise._core import PrecisionError, is_capturing, refuse_capture, warn
from halfwise.training._loss_scale import Scaler
from halfwise.training._owners import owners_of
from halfwise.training._replays import Replayed, Replays
from halfwise.training._verdict import Verdict

# Skips in a row that a lower scale cannot mend.
WARN_AFTER, RAISE_AFTER = 10, 50


@final
@dataclasses.dataclass(frozen=True)
class Step:
    """What an optimizer's step did.

    Attributes:
        applied: whether the weights were updated.
        scale: the loss scale that the batch ran at; 1.0 if there is none.
        grad_norm: the L2 norm of this optimizer's true gradients, before clipping.
        reason: why the step was not applied, else `None`.
    """

    __module__ = "halfwise.training"

    applied: bool
    scale: float
    grad_norm: float
    reason: str | None = None


class _Pending:
    """A verdict on its way to the host."""

    def __init__(self, verdict: Verdict, trackers: list[Any]) -> None:
        self.verdict, self.trackers = verdict, trackers
        self.callbacks: list[Callable[[], None]] = []
        self._figures = verdict.figures()
        self._event = None
        if not (self._figures.is_cpu or self._figures.is_meta):
            stream = torch.accelerator.current_stream(self._figures.device)
            self._figures = self._figures.to("cpu", non_blocking=True)
            self._event = stream.record_event()

    def has_arrived(self) -> bool:
        return self._event.query() if self._event else self._figures.is_cpu

    def figures(self) -> list[float]:
        if self._event:
            self._event.synchronize()
        return self._figures.tolist()


class History:
    """Counts steps, words the reasons, and objects when skipping has become hopeless."""

    __module__ = "halfwise.pickled"

    def __init__(self, scaler: Scaler) -> None:
        self.scaler = scaler
        self.applied = self.skipped = self.hopeless = 0
        self.last = Step(False, scaler.settings.initial, 0.0, "no step has been taken")
        # Set while a scheduler advances, and with it any that it is made of.
        self.is_advancing = self.has_scheduler = False
        self.replays: Replays | None = None
        self._pending: collections.deque[_Pending | Replayed] = collections.deque()
        self._is_awaited = False

    def __reduce__(self) -> tuple[Any, ...]:
        self.wait()
        state = {name: getattr(self, name) for name in ("applied", "skipped", "hopeless", "last")}
        return History, (self.scaler,), state

    @property
    def is_replayed(self) -> bool:
        """Whether a step has been captured in a CUDA graph, and so may run unseen."""
        return self.replays is not None and bool(self.replays.steps)

    def add(self, verdict: Verdict, trackers: list[Any]) -> None:
        """Log a step. On the CPU it is read at once; elsewhere, once it has arrived."""
        norm = verdict.grad_norm
        if self.replays is not None and (self.is_replayed or self.replays.device == norm.device):
            self.replays.latest = None
        elif not norm.is_cpu:
            self.replays = Replays(norm)
        self._pending.append(_Pending(verdict, trackers))
        while self._pending and self._pending[0].has_arrived():
            self._read(self._pending.popleft())

    def add_idle(self, scale: Tensor) -> None:
        """Log a step that had no gradients."""
        if is_capturing():
            return
        value = float(scale) if scale.is_cpu else self.last.scale
        idle = Step(False, value, 0.0, "no parameter of this optimizer has a gradient")
        self.then(lambda: setattr(self, "last", idle), is_urgent=False)

    def then(self, callback: Callable[[], None], is_urgent: bool = True) -> None:
        """Call back once every step so far has been read; if urgent, before the next step."""
        if not self._pending:
            callback()
            return
        self._pending[-1].callbacks.append(callback)
        self._is_awaited |= is_urgent

    def before_step(self) -> None:
        """Let a waiting scheduler set the rate. The device has a whole batch queued meanwhile."""
        if (self._is_awaited or self.is_replayed) and not is_capturing():
            self.wait()

    def wait(self) -> None:
        """Read every step so far."""
        refuse_capture("it reads what became of a step", "Make that call after a replay.")
        while self._pending:
            self._read(self._pending.popleft())
        self._is_awaited = False
        if self.replays is not None and self.replays.steps:
            applied, skipped, steps = self.replays.read()
            self.applied, self.skipped = self.applied + applied, self.skipped + skipped
            self.hopeless *= not applied
            self._pending += steps
            while self._pending:
                self._read(self._pending.popleft())
            self.replays.check_settings()

    def _read(self, pending: _Pending | Replayed) -> None:
        is_good, loss_is_finite, scale, norm = pending.figures()
        reason = None if is_good else self._reason(pending, bool(loss_is_finite), scale)
        self.last = Step(bool(is_good), scale, norm, reason)
        self.applied += bool(is_good)
        self.skipped += not is_good
        can_lower = loss_is_finite and not self.scaler.is_lowest(scale)
        self.hopeless = 0 if is_good else self.hopeless + (not can_lower)
        for tracker in () if loss_is_finite else pending.trackers:
            if rules := tracker.rules():
                rules.checked_at = None  # A weight may have outgrown float16.
        for callback in pending.callbacks:
            callback()
        if not is_good and not can_lower:
            self._object(bool(loss_is_finite))

    def _reason(self, pending: _Pending | Replayed, loss_is_finite: bool, scale: float) -> str:
        names = _names(pending.verdict.culprits(), pending.trackers)
        # Backward runs from the last layer to the first, so the last is the nearest to the cause.
        listed = ", ".join(names[-3:]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        if not loss_is_finite:
            return "the loss is not finite" + (f", nor the gradient of {listed}" if names else "")
        listed = listed or "a parameter" + " on another rank" * is_running()
        if not self.scaler.is_used:
            return f"the gradient of {listed} is not finite"
        return f"the gradient of {listed} overflowed at loss scale {scale:g}"

    def _object(self, loss_is_finite: bool) -> None:
        if self.hopeless != WARN_AFTER and self.hopeless < RAISE_AFTER:
            return
        settings = self.scaler.settings
        if not loss_is_finite:
            advice = (
                "The loss scale is not the cause: the data holds NaN or inf, or the forward pass "
                "overflows. Check the batch; then try bfloat16, or keep the module that overflows "
                'in float32 with Policy(modules={"its.path": "float32"}).'
            )
        elif settings.floor == settings.ceiling > 1:
            advice = (
                'The loss is finite, so the fixed loss scale is too high. Use loss_scale="auto".'
            )
        else:
            advice = (
                "The loss is finite and the loss scale can go no lower, so the gradient itself is "
                "too large or undefined (as for sqrt at 0). Look at the ops next to that "
                "parameter, or average the loss instead of summing it."
            )
        message = (
            f"{self.hopeless} steps in a row were skipped: {self.last.reason}. "
            f"The weights are intact.\n{advice}"
        )
        if self.hopeless == WARN_AFTER:
            warn(message)
        else:
            self.hopeless = 0
            raise PrecisionError(message)


def _names(weights: list[Any], trackers: list[Any]) -> list[str]:
    """Return the weights' names in their models, or else their places in an optimizer."""
    names: dict[Tensor | None, str] = {None: "a tensor with a hook"}
    for owner in {owner for w in weights if w is not None for owner in owners_of(w)}:
        for g, group in enumerate(owner.param_groups()):
            names |= {w: f"param_groups[{g}]['params'][{p}]" for p, w in enumerate(group["params"])}
    for tracker in reversed(trackers):
        if (model := tracker.model()) is not None:
            names |= {weight: name for name, weight in model.named_parameters()}
    return [names.get(weight, "a parameter") for weight in weights]
