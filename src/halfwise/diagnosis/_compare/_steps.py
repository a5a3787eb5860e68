"""A step of the user's model in each setting, written as its user would write it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from halfwise._core import saved_random_state, tensors_within
from halfwise.conversion import Example
from halfwise.diagnosis._compare._settings import FLOAT32, Setting
from halfwise.diagnosis._trial import FixedNoise, Trial, check_loss, fresh
from halfwise.ops import HALVES
from halfwise.policy import Policy
from halfwise.runtime import autocast, dropping_logits, outside_policy
from halfwise.testing import leaves_of
from halfwise.training import LossScale, drop_note, prepare, store_weights, unprepare


class Outcome(NamedTuple):
    """What one example gives."""

    result: Any
    gradients: list[Tensor | None]
    has_overflowed: bool  # A scaled gradient is not finite, though the loss is.


class Workload:
    """The model, its examples and its loss. A first run shows what kind of step they make."""

    def __init__(self, trial: Trial) -> None:
        self.stand_ins, self.examples, self.loss = trial
        model = self.stand_ins.model
        tensors = [*model.parameters(), *tensors_within(self.examples)]
        self.devices = [*dict.fromkeys(t.device for t in tensors if not t.is_cpu)]
        self.device = self.devices[0] if self.devices else torch.device("cpu")
        self._rewind = saved_random_state({*self.devices, *self.stand_ins.snapshot.devices})
        self.is_frozen = not any(weight.requires_grad for weight in model.parameters())
        self.needs_grad = self.trains = self.loss is not None and not self.is_frozen
        self.is_reentrant = self.is_sparse = False
        try:
            self._explore()
        except Exception as error:
            error.add_note("halfwise.compare was running example 0 in float32.")
            raise

    def _explore(self) -> None:
        if not self.trains:
            result = self._first_outcome().result
            if self.is_frozen or _own_loss(result) is None:
                return
            self.needs_grad, self.loss = True, lambda output, *_: _own_loss(output)
            with self.set_up(FLOAT32) as step:
                loss = _own_loss(step.forward(step.example(0)))
                self.needs_grad = self.trains = loss is not None and loss.requires_grad
        gradients = self._first_outcome().gradients
        self.is_sparse = any(g is not None and g.is_sparse for g in gradients)

    def _first_outcome(self) -> Outcome:
        try:
            return self.outcome(FLOAT32, 0)
        except RuntimeError as error:
            if "use_reentrant" in str(error) and not self.is_reentrant:
                self.is_reentrant = True  # Such a checkpoint refuses backward's `inputs`.
            elif "require grad" in str(error) and not self.needs_grad:
                self.needs_grad = True  # Its forward takes a gradient, as for forces from energy.
            else:
                raise
        return self._first_outcome()

    def outcome(self, setting: Setting, number: int, scale: float = 1.0) -> Outcome:
        """Run an example with the noise that every other setting gets, and update nothing."""
        with self.set_up(setting, scale) as step, FixedNoise():
            return step.outcome(number)

    @contextlib.contextmanager
    def set_up(self, setting: Setting, scale: float = 1.0) -> Iterator["Step"]:
        """Give the model copies of its tensors, and yield a step that may change those."""
        with (
            self.stand_ins.swapped_in(widen=setting.dtype not in HALVES),
            torch.set_grad_enabled(self.needs_grad),
            contextlib.ExitStack() as end,
        ):
            end.callback(self._rewind)
            yield Step(self, setting, scale, end)

    def wait(self) -> None:
        """Wait for the GPUs to finish their work."""
        for device in self.devices:
            torch.get_device_module(device).synchronize(device)


class Step:
    """The model in one setting, with an optimizer if it trains. `end` undoes what it does."""

    def __init__(
        self, work: Workload, setting: Setting, scale: float, end: contextlib.ExitStack
    ) -> None:
        self._work, self._setting, self._end = work, setting, end
        # The copies still name the user's optimizer as their owner, which must not hear of this.
        self._model = unprepare(work.stand_ins.model)
        self._weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._is_first = True
        is_scaled = setting.dtype == torch.float16 and work.trains
        self._scaler = torch.amp.GradScaler(
            work.device.type, scale, enabled=is_scaled and not setting.policy
        )
        self._optimizer: Any = self._new_optimizer() if work.trains else None
        if setting.policy and work.trains:
            _, self._optimizer = prepare(
                self._model,
                self._optimizer,
                policy=setting.policy,
                loss_scale=LossScale(initial=scale) if is_scaled else "auto",
            )
        elif setting.policy:
            prepare(self._model, policy=setting.policy)
        elif setting.dtype in HALVES:  # Autocast too needs the trained weights in float32.
            store_weights(dict.fromkeys(self._model.modules()), Policy(setting.dtype))

    def _new_optimizer(self) -> optim.Optimizer:
        """At a rate of zero the update costs the same, and every step sees the same weights."""
        if self._work.is_sparse:
            return optim.SGD(self._weights, lr=0.0)
        is_fused = all(weight.is_floating_point() for weight in self._weights)
        return optim.AdamW(self._weights, lr=0.0, fused=is_fused)

    def example(self, number: int) -> Example:
        """Return a copy of an example, for one step."""
        return fresh(self._work.examples[number], self._setting.dtype not in HALVES)

    def forward(self, example: Example) -> Any:
        return self._model(*example) if isinstance(example, tuple) else self._model(**example)

    def take(self, example: Example, number: int) -> None:
        """Take one whole step."""
        with self._region():
            if not self._work.trains:
                self.forward(example)
                return
            loss = self._loss(self.forward(example), example, number)
        self._backward(loss)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()

    def outcome(self, number: int) -> Outcome:
        """Return the result and the true gradients, in float32."""
        example = self.example(number)
        with self._region():
            with dropping_logits(self._model, False):  # They are what the error is measured on.
                output = self.forward(example)
            with outside_policy(writes_weights=False):  # The loss may write to the output.
                (result,) = fresh((output,), widen=True, detach=True)
            if not self._work.trains:
                return Outcome(result, [], False)
            loss = self._loss(output, example, number)
        self._backward(loss)
        self._scaler.unscale_(self._optimizer)
        gradients = [weight.grad for weight in self._weights]
        may_overflow = self._setting.dtype == torch.float16 and bool(loss.isfinite())
        return Outcome(result, gradients, may_overflow and not are_finite(gradients))

    def _region(self) -> contextlib.AbstractContextManager[Any]:
        _, dtype, policy = self._setting
        torch.clear_autocast_cache()  # A block of the caller's would keep it from step to step.
        if policy:
            return autocast(policy)
        is_half = dtype in HALVES
        return (
            torch.autocast(self._work.device.type, dtype) if is_half else contextlib.nullcontext()
        )

    def _loss(self, output: Any, example: Example, number: int) -> Tensor:
        assert self._work.loss is not None
        if not self._is_first:
            return self._work.loss(output, example, number)
        # Only the first step, which is never timed, pays for finding what else the loss uses.
        self._is_first = False
        with self._work.stand_ins.saving_called_modules():
            loss = self._work.loss(output, example, number)
        check_loss(loss, [*self._weights])
        for leaf in {*leaves_of([loss])}.difference(self._weights):
            _set_aside(leaf, self._end)
        return loss

    def _backward(self, loss: Tensor) -> None:
        inputs = None if self._work.is_reentrant else self._weights
        if self._setting.policy:
            self._optimizer.backward(loss, inputs=inputs)
        else:
            self._scaler.scale(loss).backward(inputs=inputs)


def are_finite(gradients: list[Tensor | None]) -> bool:
    return all(g is None or g.to_dense().isfinite().all() for g in gradients)


def _set_aside(leaf: Tensor, end: contextlib.ExitStack) -> None:
    """Until `end`, keep a tensor that is not the model's from its gradient and its optimizer."""
    end.callback(setattr, leaf, "grad", leaf.grad)
    end.callback(vars(leaf).update, dict(vars(leaf)))
    leaf.grad = None
    drop_note(leaf)


def _own_loss(output: Any) -> Tensor | None:
    """Return the loss that a model returns: alone, first in a tuple, or under the name `loss`."""
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif hasattr(output, "loss"):
        output = output.loss
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    is_loss = isinstance(output, Tensor) and not output.dim() and output.is_floating_point()
    return output if is_loss else None
