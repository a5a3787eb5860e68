"""The learning-rate scheduler that `prepare` returns."""

from typing import Any, final

from torch.optim.lr_scheduler import LRScheduler

from halfwise.training._optimizer import PreparedOptimizer


@final
class PreparedScheduler(LRScheduler):
    """A scheduler that stands still while its optimizer skips. Get one from `halfwise.prepare`."""

    __module__ = "halfwise.training"

    _scheduler: LRScheduler
    _seen: tuple[int, int]
    optimizer: PreparedOptimizer

    def __init__(self, scheduler: LRScheduler, optimizer: PreparedOptimizer) -> None:
        optimizer._awaits_scheduler = False
        log = optimizer._stepper.log
        vars(self).update(
            _scheduler=scheduler, optimizer=optimizer, _seen=(log.applied, log.skipped)
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_scheduler" not in vars(self):
            raise AttributeError(name)
        return getattr(self._settled(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(type(self), name):
            vars(self)[name] = value
        else:
            setattr(self._settled(), name, value)

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Advance, unless every optimizer step since the last call was skipped."""
        log = self.optimizer._stepper.log

        def advance() -> None:
            (applied, skipped), self._seen = self._seen, (log.applied, log.skipped)
            if log.applied > applied or log.skipped == skipped:
                self._scheduler.step(*args, **kwargs)

        log.then(advance)

    def get_last_lr(self) -> Any:
        """Return the current learning rates."""
        return self._settled().get_last_lr()

    def get_lr(self) -> Any:
        """Return what the wrapped scheduler's `get_lr` returns."""
        return self._settled().get_lr()

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped scheduler's state."""
        return self._settled().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the wrapped scheduler's state."""
        self._settled().load_state_dict(state_dict)

    def _settled(self) -> LRScheduler:
        self.optimizer._stepper.log.wait()
        return self._scheduler
