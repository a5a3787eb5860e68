"""Measuring a policy's error on the examples, against the float32 model."""

import contextlib
import math
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from halfwise._core import (
    Metric,
    Outputs,
    as_array,
    check_metric,
    distance,
    first_line,
    least_passing,
    saved_random_state,
    tensors_within,
)
from halfwise.conversion import Example
from halfwise.diagnosis._trial import (
    FixedNoise,
    Loss,
    StandIns,
    backward,
    check_loss,
    check_reference,
    fresh,
)
from halfwise.diagnosis._tune._op_recorder import LOSS, OpRecorder
from halfwise.ops import HALVES
from halfwise.policy import Policy
from halfwise.runtime import ModelRules, Rules, Scope, attach, entered
from halfwise.training import as_loss_scale, scaled, store_weights, sum_in_float32

# The two ways to apply a policy. They differ in the weights' types, and in which module they take
# to be running when one is shared or has its `forward` called directly.
WAYS = ("prepare", "autocast")

# A float32 gradient that moves this much with the loss scale is the rounding noise of a true zero.
_NOISE = 0.02
_ODD_SCALE = 1.2345  # A power of two would not change any rounding.


class _Result(NamedTuple):
    outputs: Outputs
    gradients: list[Any]  # `None` where the true one is zero, and has no relative error


class _OwnCodeRules(ModelRules):
    """A policy, plus float32 for the code of some modules but not for the modules inside them.

    A `Policy` cannot express that, but the search needs it to measure each module alone.
    """

    def __init__(self, policy: Policy, paths: Collection[str]) -> None:
        # The runtime asks about modules only under a policy that names one.
        super().__init__(policy.replace(modules={"": "float32"}))
        self._given, self._promoted = Rules(policy), paths

    def for_module(self, path: str) -> str | None:
        return "float32" if path in self._promoted else self._given.for_module(path)


class Runs:
    """Runs the examples. It keeps the float32 results, and in `traces` what each way called."""

    def __init__(
        self,
        stand_ins: StandIns,
        examples: list[Example],
        loss: Loss | None,
        metric: Metric,
        tolerance: float,
        show: Callable[[str], None],
    ) -> None:
        self._stand_ins, self._examples, self._loss, self._show = stand_ins, examples, loss, show
        self.metric, self.step, self.count = metric, "running in float32", 0
        self.last_failure: str | None = None
        self._needs_grad = loss is not None
        tensors = (*stand_ins.model.parameters(), *tensors_within(examples))
        self._rewind = saved_random_state(
            {tensor.device for tensor in tensors} | stand_ins.snapshot.devices
        )
        self.traces = {way: OpRecorder(sizes=True) for way in WAYS}
        exact = Policy("float32", accumulate="float32")

        def reference(way: str, scale: float) -> Generator[_Result, None, None]:
            return self._results(exact, (), way, self.traces[way], [scale])

        try:
            self._wanted = list(reference("prepare", 1.0))
        except RuntimeError as error:
            if self._needs_grad or "require grad" not in str(error):
                raise
            # The model's forward takes a gradient, as one that derives forces from energy does.
            self._needs_grad, self.count, self.traces["prepare"] = True, 0, OpRecorder(sizes=True)
            self._wanted = list(reference("prepare", 1.0))
        for number, (outputs, gradients) in enumerate(self._wanted):
            check_reference(number, list(outputs.arrays), gradients, _are_finite(gradients))
            check_metric(metric, outputs, tolerance)
        self.noise = 0.0  # between two float32 runs
        with contextlib.closing(reference("autocast", _ODD_SCALE)) as results:
            for wanted, again in zip(self._wanted, results, strict=True):
                self.noise = max(self.noise, metric.error(again.outputs, wanted.outputs))
                for place, gradient in enumerate(wanted.gradients):
                    if not gradient.any() or distance(again.gradients[place], gradient) > _NOISE:
                        wanted.gradients[place] = None

    def error(
        self,
        policy: Policy,
        ways: Sequence[str],
        own_code: Collection[str] = (),
        trace: OpRecorder | None = None,
    ) -> float:
        """Return the worst error. The modules in `own_code` run their own code in float32."""
        scale = as_loss_scale("auto", policy.dtype)
        halvings = round(math.log2(scale.initial / scale.floor))
        scales = [scale.initial / 2**count for count in range(halvings + 1)]
        worst = 0.0
        for way in ways:
            results = self._results(policy, own_code, way, trace, scales)
            try:
                with contextlib.closing(results):
                    for got, wanted in zip(results, self._wanted, strict=True):
                        worst = max(worst, _worst_error(self.metric, got, wanted))
                        if worst == math.inf and trace is None:
                            return worst
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # A NaN can trip any check in a model that ran in float32.
                self.last_failure = f"{type(error).__name__}: {first_line(error)}"
                return math.inf
        return worst

    def _results(
        self,
        policy: Policy,
        own_code: Collection[str],
        way: str,
        trace: OpRecorder | None,
        scales: list[float],
    ) -> Generator[_Result, None, None]:
        self.count += 1
        self._show(f"{self.step}, run {self.count}")
        model, is_exact = self._stand_ins.model, policy.dtype == torch.float32
        with self._stand_ins.swapped_in(widen=is_exact):
            for part, own in () if is_exact else self._stand_ins.prepared_parts.items():
                store_weights(attach(part, own), own)
            rules = _OwnCodeRules(policy, own_code) if own_code else ModelRules(policy)
            # A layer takes 8 bits on a larger batch, so it is judged in them on any example.
            rules.wants_paths = rules.any_rows = True
            rules.drops_logits = False
            if way == "prepare":
                store_weights(attach(model, policy, rules), policy)
            for weight in model.parameters():
                if weight.requires_grad and weight.dtype in HALVES:
                    sum_in_float32(weight)
            scope = Scope(Rules(policy) if way == "prepare" else rules, policy.strict)
            loss_scope = scope._replace(rule="float32" if LOSS in own_code else None)
            for number, example in enumerate(self._examples):
                if trace:
                    trace.example = number
                self._rewind()
                try:
                    yield self._run(
                        number, fresh(example, is_exact), scope, loss_scope, trace, scales
                    )
                except Exception as error:
                    error.add_note(f"halfwise.tune was running example {number}.")
                    raise
                finally:
                    self._rewind()
            if self.count == 1:
                self._stand_ins.note_writes()

    def _run(
        self,
        number: int,
        example: Example,
        scope: Scope,
        loss_scope: Scope,
        trace: OpRecorder | None,
        scales: list[float],
    ) -> _Result:
        model: nn.Module = self._stand_ins.model
        dtype, watch = scope.rules.policy.dtype, trace or contextlib.nullcontext()
        leaves = [t for t in (*model.parameters(), *tensors_within(example)) if t.requires_grad]
        with torch.set_grad_enabled(self._needs_grad):
            if trace:
                trace.is_in_loss = False
            with FixedNoise(), entered(scope, dtype), watch:
                output = model(*example) if isinstance(example, tuple) else model(**example)
            outputs = Outputs.of(output)._replace(as_returned=self._kept(output))
            if self._loss is None:
                return _Result(outputs, [])
            if trace:
                trace.is_in_loss = True
            guard = self._stand_ins.saving_called_modules()
            with guard, FixedNoise(), entered(loss_scope, dtype), watch:
                loss = self._loss(output, example, number)
            check_loss(loss, leaves)
            return _Result(outputs, _gradients(loss, list(dict.fromkeys(leaves)), scales))

    def _kept(self, output: Any) -> Callable[[], Any]:
        """Return what copies an output for the user's metric. It and the loss may write to one."""
        kept = fresh((None if self.metric.name else output,), widen=True, detach=True)
        return lambda: next(iter(fresh(kept, widen=False)))


def _gradients(loss: Tensor, leaves: list[Tensor], scales: list[float]) -> list[Any]:
    """Return the gradients at the first scale that does not overflow, where training settles."""

    def at(scale: float) -> list[Any]:
        backward(scaled(loss, torch.tensor(scale)), leaves)
        found = [
            as_array(torch.zeros_like(t) if t.grad is None else t.grad) / scale for t in leaves
        ]
        for leaf in leaves:
            leaf.grad = None
        return found

    best = at(scales[0])
    if _are_finite(best) or not loss.isfinite().all():
        return best

    def fits(place: int) -> bool:
        nonlocal best
        is_finite = _are_finite(found := at(scales[place]))
        best = found if is_finite else best
        return is_finite

    least_passing(0, len(scales), fits)
    return best


def _are_finite(gradients: list[Any]) -> bool:
    return all(np.isfinite(gradient).all() for gradient in gradients)


def _worst_error(metric: Metric, got: _Result, wanted: _Result) -> float:
    if len(got.gradients) != len(wanted.gradients) or not _are_finite(got.gradients):
        return math.inf
    pairs = zip(got.gradients, wanted.gradients, strict=True)
    errors = [distance(one, other) for one, other in pairs if other is not None]
    return max([metric.error(got.outputs, wanted.outputs), *(e**metric.power for e in errors)])
