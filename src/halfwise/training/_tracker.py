"""What must happen when a training batch enters a prepared model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfwise import _torch
from halfwise.ops._floats import HALVES
from halfwise.runtime._mode import outside_policy
from halfwise.runtime._modules import forward_of
from halfwise.training._gradients import sum_in_float32
from halfwise.training._ranks import watch_ranks

# Larger integer buffers are tables or packed weights, not statistics.
_LARGEST_COUNTER = 1 << 16
_HOOKED = "_halfwise_tracked"
_LAZY_HOOK = "_halfwise_lazy_hook"

_Copies = list[tuple[nn.Module, str, Tensor]]


class Tracker:
    """Saves a model's running statistics before a batch, and puts them back if its step is bad.

    It also has half weights sum their gradients in float32, even under a plain `loss.backward()`.
    All the optimizers of a model share one.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.ranks = watch_ranks(model)
        self.has_batch = False
        self._saved: _Copies = []
        # Modules whose statistics this batch has yet to save, should they come to be trained.
        self._unsaved: list[nn.Module] = []
        self._before_no_grad: _Copies | None = None
        self._settled_by: set[int] = set()
        self._widened: list[Tensor] | None = None
        for module in model.modules():
            if forward := forward_of(module):
                forward.rules.watchers.add(self)
                if any(_torch.persistent_buffers(module)) and not hasattr(module, _HOOKED):
                    module.register_load_state_dict_post_hook(_after_load)
                    vars(module)[_HOOKED] = True
                is_lazy = any(map(nn.parameter.is_lazy, module.buffers(recurse=False)))
                if is_lazy and not hasattr(module, _LAZY_HOOK):
                    # It runs after the module's own hook, which makes the buffers.
                    vars(module)[_LAZY_HOOK] = module.register_forward_pre_hook(_after_lazy_init)

    def __reduce__(self) -> tuple[Any, ...]:
        return tracker_of, (self.model,)

    def before_forward(self) -> None:
        is_saved = self.has_batch and not any(module.training for module in self._unsaved)
        if is_saved and self._widened is not None:
            return
        with outside_policy():
            if self._widened is None:
                self._widened = [w for w in self.model.parameters() if is_trained_half(w)]
                for weight in self._widened:
                    sum_in_float32(weight)
            if not is_saved:
                self._save()

    def before_no_grad(self) -> None:
        # No step judges such a pass, and it may be a calibration that a bad step should not undo.
        if not self.has_batch and self._before_no_grad is None:
            with outside_policy():
                norms = [m for m in self.model.modules() if isinstance(m, _torch.NormBase)]
                self._before_no_grad = _copies(norms)

    def after_load(self, module: nn.Module) -> None:
        """Drop a module's saved statistics, because a checkpoint has replaced them."""
        self._saved = [entry for entry in self._saved if entry[0] is not module]
        if self._before_no_grad:
            self._before_no_grad = [e for e in self._before_no_grad if e[0] is not module]
        if module not in self._unsaved:
            self._unsaved.append(module)

    def after_lazy_init(self, module: nn.Module) -> None:
        """Save the statistics that a lazy module did not have when this pass began."""
        with outside_policy():
            if self.has_batch and module not in self._unsaved:
                self._saved += _copies([module])
            elif self._before_no_grad is not None:
                self._before_no_grad += _copies([module])

    def after_backward(self) -> None:
        """Let `.grad` take either type again, so that it can be assigned."""
        for weight in self._widened or ():
            weight.grad_dtype = None
        self._widened = None

    def forget(self) -> None:
        """Drop the saved statistics, because a checkpoint has replaced them."""
        self.has_batch, self._saved = False, []

    @torch.no_grad()
    def settle(self, is_good: Tensor | bool, by: object) -> None:
        """End the batch. Each optimizer may undo it once, until the next one begins."""
        self.after_backward()
        self.ranks.after_step()
        if id(by) not in self._settled_by:
            # They may have overflowed in a batch that another optimizer skipped, or that none saw.
            are_sound = _are_sound(self._saved)
            if isinstance(are_sound, Tensor) and isinstance(is_good, Tensor):
                are_sound = are_sound.to(is_good.device)
            if (keeps := is_good & are_sound) is not True:
                self.undo(keeps)
        self._settled_by.add(id(by))
        self.has_batch = False

    @torch.no_grad()
    def undo(self, unless: Tensor | bool = False) -> None:
        """Put the saved statistics back."""
        _restore(self._saved, unless)

    @torch.no_grad()
    def _save(self) -> None:
        if not self.has_batch:
            earlier, self._before_no_grad = self._before_no_grad or [], None
            if (are_sound := _are_sound(earlier)) is not True:
                _restore(earlier, are_sound)
            self._saved = []
            self._unsaved = [m for m in self.model.modules() if any(_torch.persistent_buffers(m))]
            self.has_batch = True
            self._settled_by.clear()
        self._saved += _copies([module for module in self._unsaved if module.training])
        self._unsaved = [module for module in self._unsaved if not module.training]


@torch.no_grad()
def _copies(modules: Sequence[nn.Module]) -> _Copies:
    """Return copies of the buffers that may hold these modules' running statistics."""
    found = [
        (module, name, buffer)
        for module in modules
        for name, buffer in _torch.persistent_buffers(module)
        if not nn.parameter.is_lazy(buffer)
        and buffer.layout == torch.strided
        and (buffer.is_floating_point() or buffer.numel() <= _LARGEST_COUNTER)
        and 0 not in buffer.stride()
    ]
    copies = [(module, name, torch.empty_like(buffer)) for module, name, buffer in found]
    _torch.copy_all([copy for _, _, copy in copies], [buffer for _, _, buffer in found])
    return copies


def _pairs(copies: _Copies) -> list[tuple[Tensor, Tensor]]:
    """Return each buffer that is still there, with its copy."""
    return [
        (buffer, saved)
        for module, name, saved in copies
        if isinstance(buffer := getattr(module, name, None), Tensor) and buffer.shape == saved.shape
    ]


def _restore(copies: _Copies, unless: Tensor | bool) -> None:
    for buffer, saved in _pairs(copies):
        if isinstance(unless, Tensor):
            saved = torch.where(unless.to(buffer.device), buffer, saved.to(buffer.device))
        # Not a change for autograd to object to: a graph may still hold this buffer.
        buffer.data.copy_(saved)


def _are_sound(copies: _Copies) -> Tensor | bool:
    """Tell whether no norm's statistic has become NaN or infinite. This waits for no device."""
    norms = [e for e in copies if isinstance(e[0], _torch.NormBase) and e[2].is_floating_point()]
    if not (pairs := _pairs(norms)):
        return True
    device = pairs[0][0].device
    now, before = (
        torch.cat([tensor.to(device).flatten() for tensor in side]).isfinite()
        for side in zip(*pairs, strict=True)
    )
    are_sound = (now >= before).all()
    return bool(are_sound.tolist()) if are_sound.is_cpu else are_sound


def _trackers(module: nn.Module) -> list[Tracker]:
    forward = forward_of(module)
    return [w for w in forward.rules.watchers if isinstance(w, Tracker)] if forward else []


def _after_load(module: nn.Module, _: object) -> None:
    for tracker in _trackers(module):
        tracker.after_load(module)


def _after_lazy_init(module: nn.Module, _: object) -> None:
    vars(module).pop(_LAZY_HOOK).remove()
    for tracker in _trackers(module):
        tracker.after_lazy_init(module)


def tracker_of(model: nn.Module) -> Tracker:
    """Return the model's tracker."""
    return next((t for t in _trackers(model) if t.model is model), None) or Tracker(model)


def is_trained_half(weight: Tensor) -> bool:
    """Tell whether this is a half weight that gets gradients."""
    return weight.dtype in HALVES and weight.requires_grad and not nn.parameter.is_lazy(weight)
