"""The optimizer that `prepare` returns."""

from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from torch import Tensor, optim

from halfwise import _torch
from halfwise._errors import warn
from halfwise._torch_compile import uncompiled
from halfwise.runtime._mode import outside_policy
from halfwise.training import _state
from halfwise.training._log import Step
from halfwise.training._stepper import Stepper


@final
class PreparedOptimizer(optim.Optimizer):
    """An optimizer that scales the loss, keeps master weights, and skips bad steps.

    It shares `param_groups` and `state` with the optimizer that it wraps. Get one from
    `halfwise.prepare`.
    """

    __module__ = "halfwise.training"

    def __init__(self, stepper: Stepper) -> None:
        self.__setstate__({"_stepper": stepper, "_awaits_scheduler": True})

    def __getstate__(self) -> dict[str, Any]:
        self._stepper.log.wait()
        return {"_stepper": self._stepper, "_awaits_scheduler": self._awaits_scheduler}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._stepper: Stepper = state["_stepper"]
        self._awaits_scheduler: bool = state["_awaits_scheduler"]
        _torch.share_optimizer_hooks(self._stepper.optimizer, self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stepper.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self._stepper.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"PreparedOptimizer({self._stepper.optimizer!r}, {self._stepper.policy!r})"

    @property
    def last_step(self) -> Step:
        """What the last `step` did. On a GPU, reading this waits for that step to finish."""
        self._stepper.log.wait()
        return self._stepper.log.last

    @uncompiled
    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Do `loss.backward(**kwargs)` at the loss scale. Every `.grad` is the true gradient."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"backward needs the loss as a tensor, not {type(loss).__name__}.")
        with outside_policy(), torch.enable_grad():
            self._stepper.guard.backward(loss, kwargs)

    @uncompiled
    def grad(
        self, outputs: Tensor | Sequence[Tensor], inputs: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        """Do `torch.autograd.grad` at the loss scale, and return true gradients.

        Use it with `create_graph=True` for a gradient penalty. If they overflow, it lowers a
        dynamic scale and tries again, so on a GPU it waits for the result.
        """
        with outside_policy(), torch.enable_grad():
            return self._stepper.guard.grad(outputs, inputs, kwargs)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, unless the loss or a gradient is not finite: see `last_step`.

        With a closure, an overflow is not skipped: the closure runs again at a lower scale.

        Returns:
            The closure's loss, if there is a closure.

        Raises:
            PrecisionError: after 50 skips in a row that a lower scale cannot mend.
        """
        stepper = self._stepper
        _torch.mark_stepped(stepper.optimizer)
        loss = stepper.step(closure)
        if self._awaits_scheduler and stepper.log.skipped:
            self._awaits_scheduler = False
            if _torch.has_scheduler(self) or _torch.has_scheduler(stepper.optimizer):
                warn(
                    "A step was skipped, but this optimizer's scheduler does not know, and will "
                    "run ahead. Pass it too: hw.prepare(model, optimizer, scheduler)."
                )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients."""
        guard = self._stepper.guard
        guard.batch, guard.was_zeroed = None, True
        with outside_policy():
            guard.optimizer.zero_grad(set_to_none=set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group."""
        self._stepper.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state, with master weights and the loss scale."""
        with outside_policy(), torch.no_grad():
            return _state.save(self._stepper)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state. Master weights in it also set the model's half weights."""
        with outside_policy(), torch.no_grad():
            _state.load(self._stepper, state_dict)
