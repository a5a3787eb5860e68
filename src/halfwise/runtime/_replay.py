"""Making code that backward calls run in the scope of its forward pass.

Two kinds of Python code run during backward: a checkpoint's recomputation, and the `backward` of an
`autograd.Function` (a reentrant checkpoint is one). PyTorch restores its own autocast state for
them at most, never a function mode. Nor does it say when either begins, so we look for them before
every op and every change of scope: what we find then was entered in the scope now in force.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat import torch_autograd, torch_dispatch
from halfwise.ops import half_type
from halfwise.runtime._scope import Scope

Enter = Callable[[Scope, torch.dtype | None], AbstractContextManager[Any]]

_MARK = "_halfwise_replays"


class Replays:
    """Watches one function mode's ops for checkpoints and custom functions."""

    def __init__(self, enter: Enter) -> None:
        self._enter = enter
        self._results: list[tuple[weakref.ref[Tensor], bool, nn.Module | None]] = []
        self._pack_hook: object = None
        # Whether `bind` may have work even where no saved-tensor hooks are in force.
        self.is_alert = False

    def note(self, result: Any, scope: Scope) -> None:
        """Remember a result made inside `Function.forward`: if returned, it gets the node."""
        if not torch.is_inference_mode_enabled():
            # By the next op, a model that was not prepared may have returned.
            root = scope.located().root if scope.rules.needs_modules else None
            for tensor in result if isinstance(result, list | tuple) else (result,):
                if isinstance(tensor, Tensor):
                    self._results.append((weakref.ref(tensor), half_type(tensor) is not None, root))
                    self.is_alert = True

    def bind(self, scope: Scope | None) -> None:
        """Tie whatever began since the last call to `scope`; `None` is outside every policy."""
        if self._results and scope is not None:
            with torch_dispatch.without_modes():
                self._bind_functions(scope)
        hooks = torch_autograd.top_saved_tensor_hooks()
        pack_hook = hooks and hooks[0]
        if pack_hook is not self._pack_hook:
            self._pack_hook = pack_hook
            for frame in torch_autograd.open_checkpoints():
                if _first_sight(frame) and scope is not None:
                    frame.recompute_fn = self._rerun(frame.recompute_fn, _kept(scope))
        self.is_alert = bool(self._results) or pack_hook is not None

    def _bind_functions(self, scope: Scope) -> None:
        waiting = []
        for reference, was_on, root in self._results:
            tensor = reference()
            node = None if tensor is None else tensor.grad_fn
            if isinstance(node, torch_autograd.FunctionNode):
                if _first_sight(node):
                    # A checkpoint finds its islands again as it reruns.
                    is_on = was_on or hasattr(node, "run_function")
                    dtype = scope.rules.policy.dtype if is_on else torch.float32
                    self._surround(
                        node, _kept(scope if root is None else scope._replace(root=root)), dtype
                    )
            elif tensor is not None and not torch_autograd.forward_grad_enabled():
                waiting.append((reference, was_on, root))
        self._results = waiting

    def _rerun(self, recompute: Callable[..., None], scope: Scope) -> Callable[..., None]:
        enter = self._enter

        def rerun(*args: Any) -> None:
            with enter(scope, scope.rules.policy.dtype):
                recompute(*args)

        return rerun

    def _surround(self, node: Any, scope: Scope, dtype: torch.dtype) -> None:
        # If backward raises, the engine itself puts the thread's modes and flags back.
        enter = self._enter
        entered: list[AbstractContextManager[Any]] = []

        def before(_: Any) -> None:
            caches = torch.is_autocast_cache_enabled()
            entered.append(enter(scope, dtype))
            entered[-1].__enter__()
            torch.set_autocast_cache_enabled(caches)  # It would not put this one back.

        def after(*_: Any) -> None:
            entered.pop().__exit__(None, None, None)

        node.register_prehook(before)
        node.register_hook(after)


def _kept(scope: Scope) -> Scope:
    """Return the scope to come back to. Types were checked at forward time, so it is not strict."""
    return (scope.located() if scope.rules.needs_modules else scope)._replace(strict=False)


def _first_sight(thing: object) -> bool:
    is_new = not hasattr(thing, _MARK)
    setattr(thing, _MARK, True)
    return is_new
