"""Watching a backward pass that runs under a loss scale, for code that does not allow for it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_autograd
from halfwise.diagnosis import _measure
from halfwise.diagnosis._clipping import Clipping, clamp_bound, is_unscaled_bound
from halfwise.diagnosis._custom_backward import CustomBackward
from halfwise.diagnosis._findings import BACKWARD, CLIPPING, SCALE, STEP
from halfwise.diagnosis._ledger import Ledger
from halfwise.diagnosis._ops import OpCall, floats
from halfwise.diagnosis._records import Suspect
from halfwise.diagnosis._sites import GRAD_SCALER, Site, Sites
from halfwise.policy import Trait

Examining = Callable[[str], contextlib.AbstractContextManager[None]]


class ScaledPasses:
    def __init__(self, sites: Sites, ledger: Ledger, examining: Examining) -> None:
        self._sites, self._ledger, self._examining = sites, ledger, examining
        self._scale: float | None = None  # of the pass that is running
        self._scaler = ""
        self._seen: set[Any] = set()
        self._handles: list[Any] = []
        self._weights: list[Tensor] = []
        self._custom: CustomBackward | None = None
        self._clipping: Clipping | None = None

    def before(self, call: OpCall, site: Site) -> list[Any] | None:
        """Look at a call that has yet to run. Give the result to `after`."""
        node = torch_autograd.running_node()
        if node is None:
            self.end_pass()  # One that raised has not been ended.
            self._between_passes(call, site)
            return None
        if (
            site.scaler
            and site.phase == BACKWARD
            and call.op.name == "mul"
            and len(call.inputs) == 2
        ):
            self._begin_pass(call.inputs[1].item(), site.scaler)
        if self._scale is None:
            return None
        if node not in self._seen:  # A reentrant checkpoint's graph is made during backward.
            self._walk(node)
        if self._custom is None:
            self._check_hook(call, site, self._scale)
        elif self._custom.node is node:
            return self._custom.before(call)
        else:
            self._custom.give_up()
        return None

    def after(self, call: OpCall, site: Site, true: list[Any] | None, returned: Any) -> None:
        if self._custom:
            self._custom.after(call, true, returned)
        elif self._clipping and not site.is_backward and not site.in_module:
            self._clipping.after(call, site, returned)

    def on_buffer(self, returned: Any) -> None:
        """Take note of a tensor whose values come from outside PyTorch's ops."""
        if self._custom:
            with self._examining("a custom backward"):
                self._custom.hide(returned)

    def end_pass(self) -> None:
        if self._scale is None:
            return
        if self._scaler == GRAD_SCALER:
            self._clipping = Clipping(self._weights, self._scale)
        while self._handles:
            self._handles.pop().remove()
        self._scale, self._custom, self._seen, self._weights = None, None, set(), []

    def _begin_pass(self, scale: float, scaler: str) -> None:
        if self._scale is None and scale != 1:
            self._scale, self._scaler, self._clipping = scale, scaler, None
            torch_autograd.after_backward(self.end_pass)

    def _between_passes(self, call: OpCall, site: Site) -> None:
        if self._clipping is None:
            return
        if "inv_scale" in call.named:
            self._confirm(self._clipping.verdict(list(floats([call.args[0]]))))
        elif call.op.name == "amp_update_scale":
            self._clipping = None
        elif site.phase != STEP:
            self._clipping.before(call)

    def _walk(self, start: Any) -> None:
        self._seen.add(start)
        nodes = [start]
        while nodes:
            node = nodes.pop()
            fresh = {after for after, _ in node.next_functions if after} - self._seen
            self._seen |= fresh
            nodes += fresh
            if (leaf := torch_autograd.leaf_of(node)) is not None:
                self._weights.append(leaf)
            elif node is not start and _is_foreign(node):
                self._handles.append(node.register_prehook(functools.partial(self._enter, node)))
                self._handles.append(node.register_hook(functools.partial(self._leave, node)))

    def _enter(self, node: Any, grads: tuple[Any, ...]) -> None:
        with self._examining("a custom backward"):
            if self._scale is not None:
                self._custom = CustomBackward(node, grads, self._scale)

    def _leave(self, node: Any, outputs: tuple[Any, ...], _: Any) -> None:
        custom, self._custom = self._custom, None
        with self._examining("a custom backward"):
            if custom and custom.node is node and (found := custom.error(outputs)):
                name = torch_autograd.function_of(node).__name__
                site = self._sites.of_node(node, name)._replace(op=name)
                variant = "" if found[1] else "in part"
                self._confirm(
                    Suspect(SCALE, site, torch.float16, variant, found[0], scale=self._scale)
                )

    def _check_hook(self, call: OpCall, site: Site, scale: float) -> None:
        """A `GradScaler` gives scaled gradients to the hooks that clamp them."""
        line = self._sites.line_in_backward
        is_hook = self._scaler == GRAD_SCALER and line and site.is_backward
        if not (is_hook and call.op.name in Trait.CLAMPS and call.inputs):
            return
        if is_unscaled_bound(bound := clamp_bound(call), scale):
            grad = call.inputs[0].float()
            before, after = _measure.size(grad), _measure.size(grad.clamp(-bound, bound))
            if 0 < after < 0.9 * before < torch.inf:
                place, lost = site._replace(source=line, op=call.op.name), 1 - after / before
                self._confirm(Suspect(CLIPPING, place, torch.float16, "hook", lost, scale=scale))

    def _confirm(self, suspect: Suspect | None) -> None:
        if suspect:
            self._ledger.confirm(self._ledger.opened(suspect))


def _is_foreign(node: Any) -> bool:
    """Tell whether a node runs a backward that neither PyTorch nor halfwise wrote."""
    if not isinstance(node, torch_autograd.FunctionNode):
        return False
    return not torch_autograd.function_of(node).__module__.startswith(("torch.", "halfwise."))
