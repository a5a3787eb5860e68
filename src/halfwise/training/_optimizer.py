"""The optimizer that `prepare` returns, and the `step` of those that it was given."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from torch import Tensor, optim

from halfwise._compat import torch_optim
from halfwise._compat.torch_compile import uncompiled
from halfwise._core import is_capturing
from halfwise.runtime import Handle, outside_policy, running_backward
from halfwise.training import _state
from halfwise.training._backward import PreparedBackward
from halfwise.training._capture import has_rate_on_device
from halfwise.training._derivatives import true_gradients
from halfwise.training._history import Step
from halfwise.training._schedulers import hold, schedulers_of
from halfwise.training._step import Stepper
from halfwise.training._update import Update


@final
class PreparedOptimizer(optim.Optimizer):
    """An optimizer that scales the loss and skips bad steps.

    It shares its attributes, `param_groups` and `state` among them, with the optimizer that it
    wraps. Get one from `halfwise.prepare`.
    """

    __module__ = "halfwise.training"

    def __init__(self, stepper: Stepper) -> None:
        self.__setstate__({"_stepper": stepper})

    def __getstate__(self) -> dict[str, Any]:
        return {"_stepper": self._stepper}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._stepper: Stepper = state["_stepper"]
        self._optimizer: optim.Optimizer = self._stepper.optimizer()
        torch_optim.share_optimizer_hooks(self._optimizer, self)
        torch_optim.leave_unscaling_to_scaler(self._optimizer)
        guard = _guarded(self._optimizer, self._stepper)
        self._stepper.wrappers.add(self)
        vars(self)["step"] = _WrapperStep(self, guard.stepper)
        # A wrapper's other methods, such as SAM's second step, call the optimizer inside it.
        for inner in vars(self._optimizer).values():
            if isinstance(inner, optim.Optimizer) and stepper_of(inner) is None:
                _guarded(inner, self._stepper)
        self._stepper.claim_weights()
        _state.keep_in_state(self._optimizer, self._stepper)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or hasattr(type(self), name)
        if not is_own and hasattr(self._optimizer, name):
            setattr(self._optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"PreparedOptimizer({self._optimizer!r}, {self._stepper.policy!r})"

    @property
    def last_step(self) -> Step:
        """What the last `step` did. On a GPU, reading this waits for that step to finish."""
        self._stepper.history.wait()
        return self._stepper.history.last

    @uncompiled
    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Do `loss.backward(**kwargs)` at the loss scale. Every `.grad` is the true gradient."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"backward needs the loss as a tensor, not {type(loss).__name__}.")
        if outer := running_backward():
            outer.show_true_gradients()
        # Threads take turns, since `.grad` may be scaled meanwhile. A nested pass cannot wait.
        turn = contextlib.nullcontext() if outer else self._stepper.backward_lock
        with outside_policy(), torch.enable_grad(), turn:
            self._stepper.claim_weights()
            PreparedBackward(self._stepper).run(loss, kwargs)

    @uncompiled
    def grad(
        self, outputs: Tensor | Sequence[Tensor], inputs: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        """Do `torch.autograd.grad` at the loss scale, and return true gradients.

        Use it with `create_graph=True` for a gradient penalty. If they overflow, this one call is
        repeated at a lower scale, so on a GPU it waits for the result.
        """
        with outside_policy(), torch.enable_grad():
            return true_gradients(self._stepper, outputs, inputs, kwargs)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Update the weights, unless the loss or a gradient is not finite: see `last_step`.

        With a closure, an overflow is not skipped: the closure runs again at a lower scale. Other
        arguments go to the wrapped optimizer.

        Returns:
            The closure's loss, if there is a closure.

        Raises:
            PrecisionError: for float16 gradients from a plain `loss.backward()`, and after 50 skips
                in a row that a lower scale cannot mend.
        """
        return _guarded(self._optimizer, self._stepper).run(self, closure, args, kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients."""
        with outside_policy():
            self._stepper.leave_batch()
            self._stepper.note_zeroing(set_to_none)
            self._optimizer.zero_grad(set_to_none=set_to_none)
            self._stepper.was_zeroed = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group."""
        self._optimizer.add_param_group(param_group)
        self._stepper.claim_weights()

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state, with the loss scale and the count of steps."""
        with outside_policy(), torch.no_grad():
            return _state.save(self._stepper)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state that this optimizer, or the one that it wraps, returned."""
        with outside_policy(), torch.no_grad():
            _state.load(self._stepper, state_dict)


class _Step:
    """Stands as one optimizer's `step`."""

    def __init__(self, optimizer: optim.Optimizer, stepper: Stepper) -> None:
        self.stepper, self.optimizer = stepper, Handle(optimizer, "step")

    def __getattr__(self, name: str) -> Any:
        if (
            name == torch_optim.SCHEDULERS_MARK
        ):  # Each new scheduler asks, and then leaves this alone.
            stepper = self.stepper
            stepper.may_have_new_scheduler = True
            # If a CUDA graph takes the steps, there may be no later chance to find it.
            if stepper.history.is_replayed or has_rate_on_device(stepper.optimizer()):
                _hold_schedulers(stepper, stepper.optimizer())
            return True
        if name == "__signature__":
            optimizer = self.optimizer.get()
            return inspect.signature(type(optimizer).step.__get__(optimizer))
        if name in ("__name__", "__qualname__", "__func__", "__self__"):
            optimizer = self.optimizer.get()
            return getattr(type(optimizer).step.__get__(optimizer), name)
        raise AttributeError(name)


class _WrapperStep(_Step):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return PreparedOptimizer.step(self.optimizer.get(), *args, **kwargs)


class _GuardedStep(_Step):
    """Makes `step` on an optimizer that was given to `prepare` the same as on its wrapper."""

    def __init__(self, optimizer: optim.Optimizer, stepper: Stepper) -> None:
        super().__init__(optimizer, stepper)
        self._patched = torch_optim.patched_step(optimizer)

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self.optimizer.get()
        if self.stepper.is_stepping:  # The step has been judged, and this is part of it.
            return (self._patched or type(optimizer).step.__get__(optimizer))(*args, **kwargs)
        closure = args[0] if args else kwargs.pop("closure", None)
        return self.run(optimizer, closure, args[1:], kwargs)

    def run(self, caller: optim.Optimizer, closure: Any, args: Any, kwargs: Any) -> Any:
        stepper, optimizer = self.stepper, self.optimizer.get()
        for each in optimizer, *stepper.wrappers:
            torch_optim.mark_stepped(each)
        if stepper.may_have_new_scheduler and "initial_lr" in optimizer.param_groups[0]:
            stepper.may_have_new_scheduler = not _hold_schedulers(stepper, optimizer)
        return Update(stepper, optimizer, caller, self._patched).run(closure, args, kwargs)


def _hold_schedulers(stepper: Stepper, optimizer: optim.Optimizer) -> bool:
    """Have the optimizer's schedulers follow its steps. Return False if that has to wait."""
    if is_capturing():
        return False
    for scheduler in schedulers_of(optimizer, *stepper.wrappers):
        hold(scheduler, stepper.history)
    return True


def stepper_of(optimizer: optim.Optimizer) -> Stepper | None:
    """Return the state of an optimizer that `prepare` returned or was given."""
    if isinstance(optimizer, PreparedOptimizer):
        return optimizer._stepper
    return vars(optimizer).get("_halfwise_stepper")


def _guarded(optimizer: optim.Optimizer, stepper: Stepper) -> _GuardedStep:
    """Return the optimizer's guard, put outside whatever has been patched onto it since."""
    step = vars(optimizer).get("step")
    if not isinstance(step, _GuardedStep) or step.stepper is not stepper:
        step = _GuardedStep(optimizer, stepper)
        vars(optimizer).update(step=step, _halfwise_stepper=stepper)
    return step
