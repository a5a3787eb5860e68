"""Holding a learning-rate scheduler still while its optimizer skips."""

import functools
import gc
from typing import Any, final

from torch import optim
from torch.optim.lr_scheduler import LRScheduler

from halfwise._core import refuse_capture
from halfwise._migrations.schedulers import unwrap_scheduler
from halfwise.runtime import Handle
from halfwise.training._capture import has_rate_on_device
from halfwise.training._history import History

# The second is timm's.
_ADVANCING = ("step", "step_update")
_READING = ("get_last_lr", "state_dict", "load_state_dict")


class _IfHeld(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(getattr(value, "step", None), HeldMethod)


@final
class PreparedScheduler(metaclass=_IfHeld):
    """Any scheduler that stands still while its optimizer skips counts as one of these.

    A scheduler keeps its own class, so this is only for `isinstance` and annotations.
    """

    __module__ = "halfwise.training"

    def __setstate__(self, state: dict[str, Any]) -> None:
        hold(self, unwrap_scheduler(self, state)._stepper.history)


class HeldMethod:
    """Stands as one method of a scheduler. On a GPU, a step's verdict may not have arrived yet."""

    __module__ = "halfwise.pickled"

    def __init__(
        self, scheduler: Any, name: str, history: History, seen: Any = None, patched: Any = None
    ) -> None:
        self._scheduler, self._name, self.history = Handle(scheduler, name), name, history
        # The steps that had been applied and skipped at the last call.
        self._seen = seen or (history.applied, history.skipped)
        self.patched = patched
        history.has_scheduler = True

    def __reduce__(self) -> tuple[Any, ...]:
        self.history.wait()
        scheduler = self._scheduler.get()
        return HeldMethod, (scheduler, self._name, self.history, self._seen, self.patched)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scheduler = self._scheduler.get()
        method = self.patched or functools.partial(getattr(type(scheduler), self._name), scheduler)
        call = functools.partial(method, *args, **kwargs)
        if self.history.is_advancing:  # It is part of a scheduler that has been let through.
            return call()
        if self._name in _ADVANCING:
            refuse_capture("replays would not advance a scheduler", "Step it after each replay.")
            # No Python runs as a replay begins, so a rate that a graph may read is set now.
            if self.history.is_replayed or has_rate_on_device(scheduler.optimizer):
                self.history.wait()
            return self.history.then(functools.partial(self._advance, call))
        self.history.wait()
        result = call()
        if isinstance(result, dict):  # A state is a copy of the attributes.
            return {key: value for key, value in result.items() if type(value) is not HeldMethod}
        return result

    def _advance(self, call: Any) -> None:
        """Advance, unless every optimizer step since the last call was skipped."""
        history = self.history
        (applied, skipped), self._seen = self._seen, (history.applied, history.skipped)
        if history.applied > applied or history.skipped == skipped:
            try:
                history.is_advancing = True
                call()
            finally:
                history.is_advancing = False
            if history.replays is not None:
                history.replays.check_schedule()


def is_scheduler(value: object) -> bool:
    """Tell whether this is a scheduler, of PyTorch's or of another library."""
    kind = type(value)
    if hasattr(kind, "zero_grad") or not hasattr(kind, "step"):  # It is or wraps an optimizer.
        return False
    is_named = any("schedul" in base.__name__.lower() for base in kind.__mro__)
    return (is_named or issubclass(kind, LRScheduler)) and "optimizer" in getattr(
        value, "__dict__", ()
    )


def hold(scheduler: Any, history: History) -> None:
    """Make a scheduler follow this history. It keeps its class and its state."""
    history.wait()
    for name in (*_ADVANCING, *_READING):
        earlier = vars(scheduler).get(name)
        is_held = isinstance(earlier, HeldMethod) and earlier.history is history
        if hasattr(type(scheduler), name) and not is_held:
            patched = earlier.patched if isinstance(earlier, HeldMethod) else earlier
            vars(scheduler)[name] = HeldMethod(scheduler, name, history, patched=patched)


def schedulers_of(*optimizers: optim.Optimizer) -> list[Any]:
    """Return every scheduler of these optimizers. Only the garbage collector knows of them."""
    holders = gc.get_referrers(*optimizers)
    attributes = [
        h for h in holders if type(h) is dict and any(h.get("optimizer") is o for o in optimizers)
    ]
    # Anything else that is named so may step the optimizer too, and must not be held unasked.
    schedulers = [
        each
        for each in filter(is_scheduler, gc.get_referrers(*attributes) + holders)
        if isinstance(each, LRScheduler) or hasattr(each, "step_update")
    ]
    return [each for each in schedulers if any(each.optimizer is o for o in optimizers)]
