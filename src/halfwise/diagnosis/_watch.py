"""The dispatch mode that sees every op, and the hooks that see models and optimizers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from halfwise import kernels
from halfwise._compat import require, torch_autograd, torch_dispatch, torch_modules
from halfwise._core import first_line, tensors_in, type_name
from halfwise.diagnosis import _autocast, _ops
from halfwise.diagnosis._findings import MISMATCH, STEP
from halfwise.diagnosis._inspector import Inspector
from halfwise.diagnosis._ledger import Ledger
from halfwise.diagnosis._ops import OpCall, floats
from halfwise.diagnosis._records import Suspect
from halfwise.diagnosis._scaled_pass import ScaledPasses
from halfwise.diagnosis._sites import Site, Sites, module_arguments
from halfwise.diagnosis._steps import Steps
from halfwise.kernels import observers


class Watch(torch_dispatch.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module | None, target: torch.dtype | None, steps: Steps) -> None:
        require("an audit")
        super().__init__()
        self.sites, self.steps = Sites(model), steps
        self.ledger = Ledger(self.sites)
        self.inspector = Inspector(self.sites, self.ledger, target)
        self.scaled = ScaledPasses(self.sites, self.ledger, self._examining)
        self.ops = 0
        self.unchecked: dict[str, str] = {}
        self._mismatch: tuple[int, Suspect] | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch_dispatch.OPERATOR_TYPES):
            self.unchecked[func.name()] = "its inside is hidden"
            return func(*args, **kwargs)
        op = _ops.describe(func)
        site = self.sites.current(op)
        if self.sites.is_ending_step:
            self.steps.before_optimizer()
            self.steps.after_optimizer()
            self.sites.is_ending_step, self.sites.stepping = False, 0
        if op.is_view or op.is_blank:
            returned = func(*args, **kwargs)
            if op.is_blank or op.name == "lift_fresh":
                self.scaled.on_buffer(returned)
            return returned
        devices = _autocast.lost_devices(func, op)
        if devices and _autocast.is_composite(func):
            with torch.overrides.enable_reentrant_dispatch(), self:
                return torch_dispatch.call_composite(func, args, kwargs)
        self.ledger.call = self.ops = self.ops + 1
        self.ledger.name_casts(site)
        self.steps.has_backward |= site.is_backward
        call = notes = unscaled = None
        with self._examining(op.name):
            scaler, self.sites.scaler = self.sites.scaler, None
            if scaler and scaler.is_dynamic:
                self._note_scale(scaler.value.item())
            call = OpCall(func, args, kwargs)
            unscaled = self.scaled.before(call, site)
            if site.is_ours or op.name.startswith("amp_"):
                self._loss_scaling(call)
            else:
                notes = self.inspector.before(call, site)
        try:
            with _autocast.restored(devices) if devices else contextlib.nullcontext():
                returned = func(*args, **kwargs)
        except RuntimeError as error:
            if call is not None:
                self._note_mismatch(call, site, error)
            raise
        if call is not None and notes is not None:
            with self._examining(op.name):
                self.scaled.after(call, site, unscaled, returned)
                self.inspector.after(call, site, notes, returned)
                if (
                    call.targets
                    and not site.in_module
                    and site.phase != STEP
                    and not site.is_backward
                ):
                    self.steps.has_stepped |= self.sites.weight_name(call.targets[0]) is not None
        return returned

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        modules = nn.modules.module
        with (
            modules.register_module_forward_pre_hook(self._before_module),
            modules.register_module_forward_hook(self._after_module),
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ):
            observers.append(_run_kernel)
            try:
                yield
            finally:
                observers.remove(_run_kernel)
                self.scaled.end_pass()

    def note_failure(self, error: BaseException | None) -> None:
        """A mismatch in forward is a finding only if nothing caught its error."""
        if self._mismatch and self._mismatch[0] == id(error):
            self.ledger.confirm(self._mismatch[1])

    @contextlib.contextmanager
    def _examining(self, name: str) -> Iterator[None]:
        """Keep the audit's own work from being seen, and its failure from ending the run."""
        others = (
            torch_dispatch.without_dispatch_modes
            if torch_dispatch.dispatch_modes()
            else contextlib.nullcontext
        )
        try:
            with (
                others(),
                torch_dispatch.without_modes(),
                torch_dispatch.without_autocast(),
                torch.no_grad(),
            ):
                yield
        except Exception as error:
            self.unchecked.setdefault(name, first_line(error))

    def _loss_scaling(self, call: OpCall) -> None:
        """Gradients that get here are results, and what a scaler makes of them is no damage."""
        for tensor in call.inputs:
            self.inspector.follower.reach(tensor)
        if call.op.name == "amp_update_scale":
            self.steps.has_stepped = True
            self._note_scale(call.args[0].item())
        elif "inv_scale" in call.named:
            self._note_scale(1 / call.named["inv_scale"].item())

    def _note_scale(self, scale: float) -> None:
        self.ledger.scale = max(self.ledger.scale or 0.0, scale)

    def _note_mismatch(self, call: OpCall, site: Site, error: RuntimeError) -> None:
        tensors = [*call.targets, *call.inputs]
        types = sorted({tensor.dtype for tensor in tensors}, key=lambda dtype: dtype.itemsize)
        if len(types) > 1 and "type" in str(error).lower():
            detail = (
                f"{' and '.join(map(type_name, types))} together. PyTorch says: {first_line(error)}"
            )
            suspect = Suspect(MISMATCH, site, types[0], tensors[0].device.type, detail=detail)
            self._mismatch = id(error), self.ledger.opened(suspect)
            if site.is_backward:
                self.ledger.confirm(suspect)

    def _is_outermost(self, module: nn.Module) -> bool:
        if self not in torch_dispatch.dispatch_modes() or torch_autograd.running_node() is not None:
            return False
        return module is self.sites.model or len(torch_modules.running_modules()) == 1

    def _before_module(self, module: nn.Module, _: Any) -> None:
        if self._is_outermost(module) and not self.sites.stepping:
            self.sites.forget_weights()
            inputs: list[Tensor] = []
            with self._examining("a model's input"):
                inputs = tensors_in(module_arguments())
            with torch_dispatch.without_modes():
                self.steps.before_model(module, inputs)
            self.ledger.step = self.steps.finished + 1

    def _after_module(self, module: nn.Module, _: Any, output: Any) -> None:
        if self._is_outermost(module):
            with torch_dispatch.without_dispatch_modes(), self._examining("a model's output"):
                self.steps.after_model(module, outputs := tensors_in(output))
                self.inspector.take_outputs(outputs)

    def _before_step(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self not in torch_dispatch.dispatch_modes():
            return None
        self.steps.before_optimizer()
        self.ledger.step = self.steps.finished + 1
        self.sites.stepping += 1
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": self._outside_step(closure)}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._outside_step(args[1])), kwargs
        return None

    def _outside_step(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A closure is forward and backward, though the step calls it. Lightning always has one."""

        @functools.wraps(closure)
        def run(*args: Any, **kwargs: Any) -> Any:
            depth, self.sites.stepping = self.sites.stepping, 0
            result = closure(*args, **kwargs)
            self.sites.stepping = depth
            return result

        return run

    def _after_step(self, *_: Any) -> None:
        if self in torch_dispatch.dispatch_modes():
            self.sites.stepping = max(self.sites.stepping - 1, 0)
            self.steps.after_optimizer()


def _run_kernel(kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Watch a native kernel's PyTorch reference, but return the kernel's own bits."""
    watches = [mode for mode in torch_dispatch.dispatch_modes() if isinstance(mode, Watch)]
    if not watches or kernels.active() == "reference":
        return kernel(*args, **kwargs)
    with torch_dispatch.without_dispatch_modes(), torch_dispatch.without_modes(), torch.no_grad():
        # The only tuple of tensors that a kernel takes holds running statistics, which it changes.
        copies = [_copied(argument) for argument in args]
    with kernels.use("reference"), torch.no_grad():
        twin = kernel(*copies, **kwargs)
    with torch_dispatch.without_dispatch_modes():
        result = kernel(*args, **kwargs)
        for watch in watches:
            site = watch.sites.current(_ops.describe(torch.ops.aten.clone.default))
            with watch._examining(kernel.__name__):
                for tensor, same in zip(floats([result]), floats([twin]), strict=True):
                    watch.inspector.follower.adopt(tensor, same, site)
                    watch.inspector.unrounded.adopt(tensor, same)
    return result


def _copied(argument: Any) -> Any:
    is_tensors = type(argument) is tuple and all(isinstance(item, Tensor) for item in argument)
    return tuple(item.clone() for item in argument) if is_tensors else argument
