"""One optimizer step: judge the gradients, then update or skip."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from halfwise._compat import torch_optim
from halfwise._compat.torch_distributed import is_sharded
from halfwise._core import WARM_UP, PrecisionError, refuse_capture
from halfwise.kernels.update.state import Gate
from halfwise.ops import HALVES
from halfwise.runtime import in_current_scope, outside_policy
from halfwise.training._buffers import known
from halfwise.training._capture import check_step, undone_unless
from halfwise.training._fused import can_fuse, fused_step
from halfwise.training._retry import evaluate
from halfwise.training._step import Stepper
from halfwise.training._stochastic import Widened, narrow_gradient
from halfwise.training._verdict import Verdict
from halfwise.training._weight_types import widen


class _BadEvaluation(Exception):
    """Stops an optimizer that is in the middle of calling its closure."""


class Update:
    """One call of `step`, on the prepared optimizer or on one inside it."""

    def __init__(
        self,
        stepper: Stepper,
        optimizer: optim.Optimizer,
        caller: optim.Optimizer,
        patched: Callable[..., Any] | None,
    ) -> None:
        self._stepper, self._optimizer, self._caller = stepper, optimizer, caller
        self._patched = patched

    def run(self, closure: Callable[[], Any] | None, args: Any, kwargs: dict[str, Any]) -> Any:
        stepper = self._stepper
        stepper.history.before_step()
        while stepper.chores:
            stepper.chores.popitem()[1]()
        if closure is not None and _drives_closure(self._optimizer):
            refuse_capture(
                f"{type(self._optimizer).__name__} decides on the host when to call its closure",
                "Call the closure yourself, and then step() without it.",
            )
            repeated = in_current_scope(lambda: evaluate(closure, stepper))
            with outside_policy(), torch.no_grad():
                return self._run_through(repeated, args, kwargs)
        loss = None if closure is None else evaluate(closure, stepper)
        with outside_policy(), torch.no_grad():
            result = self._run_once((None, *args) if args else (), kwargs)
        return result if closure is None else loss

    def _run_once(self, args: Any, kwargs: dict[str, Any]) -> Any:
        stepper, optimizer = self._stepper, self._optimizer
        verdict = stepper.judge()
        weights = verdict.evidence[-1].weights if verdict else []
        halves = self._settle_types(weights)
        has_hooks = torch_optim.has_step_hooks(self._caller)
        # A float32 policy promises the bits of stock PyTorch.
        is_fused = stepper.policy.dtype in HALVES and not (self._patched or args or kwargs)
        is_fused = is_fused and can_fuse(optimizer, weights)
        if verdict is not None and stepper.batch is not None and stepper.batch.is_captured:
            if has_hooks or self._patched:
                refuse_capture(
                    "a step hook or a patched step is Python, which replays would not run",
                    "Do its work before or after optimizer.step().",
                )
            check_step(stepper, weights, is_fused)
            if not is_fused:
                return self._capture_own_step(verdict, halves, args, kwargs)
        # Only our kernels can skip on the device. Hooks and other optimizers need the host to know.
        is_good = verdict is None or known(verdict.is_good)
        if (is_good is False) or ((has_hooks or not is_fused) and not is_good):
            self._finish(verdict, halves)
            return None

        def update(_: object, *args: Any, **kwargs: Any) -> Any:
            # A hook may have changed the gradients.
            now = stepper.judge() if has_hooks and not self._patched else verdict
            result, clip = None, self._clip(now)
            if now is not None and is_fused and known(now.is_good) is not False:
                factor = now.is_good.float() if clip is None else clip
                gate = Gate(now.is_good, factor, stepper.count.to(factor.device))
                fused_step(optimizer, gate, stepper.policy.weights == "master", stepper.plans)
            elif not is_fused and (now is verdict or now is None or now.is_good):
                result = self._widened_step(weights, halves, clip, args, kwargs)
            self._finish(now, halves)
            return result

        return self._hooked(update)(self._caller, *args, **kwargs)

    def _capture_own_step(
        self, verdict: Verdict, halves: list[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        weights = verdict.evidence[-1].weights
        with undone_unless(verdict.is_good, self._optimizer, weights):
            result = self._widened_step(weights, halves, self._clip(verdict), args, kwargs)
        self._finish(verdict, halves)
        return result

    def _widened_step(
        self,
        weights: Sequence[Tensor],
        halves: list[Tensor],
        clip: Tensor | None,
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        widened = Widened(self._optimizer, halves)
        with widened.swapped(), _clipped(weights, clip):
            result = self._own_step(*args, **kwargs)
        widened.commit(self._stepper.count)
        return result

    def _run_through(self, closure: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Step an optimizer that calls the closure itself, perhaps many times, as L-BFGS does."""
        stepper, optimizer = self._stepper, self._optimizer
        evaluations: list[tuple[Any, Verdict | None]] = []
        weights = [weight for weight in stepper.weights() if weight.requires_grad]
        halves = self._settle_types(weights)
        rewind, widened = _saved(optimizer, weights), Widened(optimizer, halves)
        clipping = contextlib.ExitStack()

        def checked() -> Any:
            clipping.close()
            with widened.shown():
                loss = closure()
                with torch.no_grad():
                    verdict = stepper.judge()
            evaluations.append((loss, verdict))
            if verdict is not None and not verdict.is_good:
                raise _BadEvaluation
            with torch.no_grad():
                clipping.enter_context(_clipped(weights, self._clip(verdict)))
            return loss

        def update(_: object, *args: Any, **kwargs: Any) -> Any:
            with widened.swapped(), clipping:
                loss = self._own_step(*args, **kwargs)
            widened.commit(stepper.count)
            self._finish(evaluations[-1][1] if evaluations else None, halves)
            return loss

        try:
            return self._hooked(update)(self._caller, checked, *args, **kwargs)
        except (_BadEvaluation, PrecisionError) as error:
            rewind()
            if isinstance(error, PrecisionError):
                raise
        self._finish(evaluations[-1][1], halves)
        return evaluations[0][0]

    def _hooked(self, update: Callable[..., Any]) -> Callable[..., Any]:
        # A `step` that was patched onto the optimizer calls the class's, which runs the hooks.
        return update if self._patched else torch_optim.with_step_hooks(update, self._caller)

    def _own_step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self._stepper.is_stepping = True
            if self._patched:
                return self._patched(*args, **kwargs)
            return torch_optim.bare_step(self._optimizer)(self._optimizer, *args, **kwargs)
        finally:
            self._stepper.is_stepping = False

    def _settle_types(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Widen half weights that `prepare` never saw. Return those to round stochastically."""
        policy = self._stepper.policy
        halves = [w for w in weights if w.dtype in HALVES] if policy.dtype in HALVES else []
        for weight in halves:
            if policy.weights != "stochastic" or weight.dtype != torch.bfloat16:
                refuse_capture("a half weight has yet to be made float32", WARM_UP)
                widen(weight)
        return [weight for weight in halves if weight.dtype == torch.bfloat16]

    def _finish(self, verdict: Verdict | None, halves: list[Tensor]) -> None:
        for weight in halves:
            narrow_gradient(weight)
        self._stepper.finish(verdict)

    def _clip(self, verdict: Verdict | None) -> Tensor | None:
        """Return the factor that `clip_grad_norm_` would put on every gradient."""
        limit = self._stepper.max_grad_norm
        if limit is None or verdict is None:
            return None
        is_stock = self._stepper.policy.dtype == torch.float32
        grads: list[Any] = [weight.grad for weight in verdict.evidence[-1].weights if is_stock]
        if is_stock and not any(grad.is_sparse or is_sharded(grad) for grad in grads):
            norm = nn.utils.get_total_norm(grads)  # the same bits as stock
            return (limit / (norm + 1e-6)).clamp(max=1.0)
        if verdict.summary is not None:
            return verdict.summary.clip
        return (limit / (verdict.grad_norm + 1e-6)).clamp(max=1.0).float()


@contextlib.contextmanager
def _clipped(weights: Sequence[Tensor], clip: Tensor | None) -> Iterator[None]:
    """Show the optimizer clipped gradients, and then put the true ones back."""
    true = [(w, grad) for w in weights if (grad := w.grad) is not None] if clip is not None else []
    try:
        for weight, grad in true:
            assert clip is not None
            weight.grad = grad * clip.to(grad.device)
        yield
    finally:
        for weight, grad in true:
            weight.grad = grad


def _drives_closure(optimizer: optim.Optimizer) -> bool:
    """PyTorch's optimizers call a closure once, first thing, apart from L-BFGS. Others may not."""
    is_stock = type(optimizer).step.__module__.startswith("torch.optim.")
    return isinstance(optimizer, optim.LBFGS) or not is_stock


def _saved(optimizer: optim.Optimizer, weights: list[Tensor]) -> Callable[[], None]:
    """Return a function that puts weights and optimizer state back as they are now."""

    def copied(value: Any) -> Any:
        # The tensors in L-BFGS's history lists are never changed, so they can be shared.
        with contextlib.suppress(AttributeError):
            return value.clone() if isinstance(value, Tensor) else value.copy()
        return value

    values = [weight.clone() for weight in weights]
    state = {w: {k: copied(v) for k, v in s.items()} for w, s in optimizer.state.items()}

    def rewind() -> None:
        for weight, value in zip(weights, values, strict=True):
            weight.copy_(value)
        optimizer.state.clear()
        optimizer.state.update(state)

    return rewind
