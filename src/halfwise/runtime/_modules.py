"""Making a model carry its policy."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from halfwise import _torch, _torch_compile
from halfwise._errors import warn
from halfwise._torch_compile import at_trace_time, never_a_frame, not_a_frame
from halfwise.ops._floats import HALVES
from halfwise.ops._large import converted
from halfwise.policy import Policy
from halfwise.policy._arguments import Args
from halfwise.runtime import _traced
from halfwise.runtime._containers import map_tensors
from halfwise.runtime._fusions import fuse_loss, fused_forward
from halfwise.runtime._mode import current_scope, entered
from halfwise.runtime._scope import Rules, Scope, unmatched
from halfwise.runtime._trace import current_trace


class Watcher(Protocol):
    def before_forward(self) -> None:
        """Called when code outside a model enters it with gradients on."""

    def before_no_grad(self) -> None:
        """Called when it enters a module in training mode with gradients off."""


class ModelRules(Rules):
    """The rules of one prepared model. Copies of the model start with no watchers."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self.frames: dict[type, Callable[..., Any]] = {}

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Policy]]:
        return ModelRules, (self.policy,)

    def announce(self, wants_gradient: bool, is_training: bool) -> None:
        """Tell the watchers that code outside the model is entering it."""
        if wants_gradient:
            for watcher in self.watchers:
                watcher.before_forward()
        elif is_training and not _torch.is_transforming():
            for watcher in self.watchers:
                watcher.before_no_grad()


class Forward:
    """Stands as a module's `forward`, and runs the real one under the model's policy.

    Hooks could not do this: they miss a direct call of `forward`, and after a `KeyboardInterrupt`
    they would leave the policy switched on.
    """

    def __init__(self, module: nn.Module, rules: ModelRules, path: str, rule: str | None) -> None:
        earlier = vars(module).get("forward")
        self.custom: Any = earlier.custom if isinstance(earlier, Forward) else earlier
        self.fused = fused_forward(module, rules.policy)
        self.is_stock = type(module).forward.__module__.startswith("torch.")
        self.module = module
        self.rules = rules
        self.scope = Scope(rules, rules.policy.strict, rules, path, rule)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The real `forward`. `inspect.signature` follows this name."""
        return self.custom or self.fused or types.MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__globals__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    # `torch.compile(model)` runs this eagerly, and compiles the real `forward` under its scope.
    @not_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            widens = _begin(_wants_gradient(args), self.module.training)
            with _traced.block():
                output = self._traceable()(*args, **kwargs)
            return _in_float32(output) if widens else output
        forward, block, widens = self._enter(args)
        if self.is_stock and _torch_compile.frame_callback() is not None:
            forward = self._with_frame(forward)
        with block:
            output = forward(*args, **kwargs)
        return _in_float32(output) if widens else output

    @never_a_frame
    def _enter(self, args: Args) -> tuple[Callable[..., Any], entered, bool]:
        outer = current_scope()
        if outer is not None and outer.owner is self.rules:
            return self.__wrapped__, entered(_inner_scope(outer, self.scope), None), False
        self.rules.announce(_wants_gradient(args), self.module.training)
        if self.rules.policy.weights != "float32":
            _torch_compile.at_each_compilation(_torch_compile.hide_wide_gradients)
        _traced.expect_compilation(is_in_scope=outer is not None)
        block = entered(self.scope, self.rules.policy.dtype)
        return self.__wrapped__, block, _enter_model(self.rules, outer)

    @never_a_frame
    def _with_frame(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Give Dynamo a frame to start from. It starts from none in PyTorch's own modules.

        A layer that runs eagerly because of a graph break gets none: it is not worth a graph.
        """
        outer = current_scope()
        if outer and outer.owner is self.rules and not _torch_compile.is_call_compiled():
            return forward
        frames, kind = self.rules.frames, type(self.module)
        if kind not in frames:
            frames[kind] = _torch_compile.with_own_graphs(_framed)
        return functools.partial(frames[kind], forward)

    def _traceable(self) -> Callable[..., Any]:
        """Return `__wrapped__`, without the method object that Dynamo cannot make."""
        module = self.module
        return self.custom or self.fused or functools.partial(type(module).forward, module)


class HookedCall(Forward):
    """Stands as a module's whole call, so that its hooks run under the policy too.

    The older `spectral_norm` and `weight_norm` compute a weight in a hook.
    """

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return _torch.call_with_hooks(self.module)

    def _traceable(self) -> Callable[..., Any]:
        return functools.partial(_torch.run_with_hooks, self.module)


def _framed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _wants_gradient(args: Args) -> bool:
    # A reentrant checkpoint runs without gradients now, and with them in backward.
    return torch.is_grad_enabled() or any(getattr(a, "requires_grad", False) for a in args)


def _inner_scope(outer: Scope, own: Scope) -> Scope:
    """Return the scope of a module that is called from inside its own model."""
    if outer.rules is own.rules and outer.strict == own.strict:
        return own
    rule = own.rule if outer.rules is own.rules else outer.rules.for_module(own.path)
    return outer._replace(path=own.path, rule=rule)


def _enter_model(rules: ModelRules, outer: Scope | None) -> bool:
    """Note a call from outside the model. Return whether its results should become float32."""
    if outer is not None and outer.rules.policy.modules == rules.policy.modules:
        outer.rules.is_checked = True
    is_alone = outer is None or outer.rules.policy.dtype == torch.float32
    return is_alone and rules.policy.dtype != torch.float32


@at_trace_time
def _begin(wants_gradient: bool, is_training: bool) -> bool:
    """Do `Forward._enter` for traced code. The watchers are told each time that the graph runs."""
    trace = current_trace()
    outer = trace.scope
    # The patterns of a block inside the model's `forward` are matched against the path.
    by_path = bool(outer and outer.rules is not outer.owner and outer.rules.policy.modules)
    forward: Forward = _torch_compile.traced_object(
        "self",
        lambda f: (f.rules, f.scope.rule, by_path and f.scope.path),
        "a module of the same prepared model, with the same rule",
    )
    rules = forward.rules
    if outer is not None and outer.owner is rules:
        _traced.begin(_inner_scope(outer, forward.scope), None)
        return False
    trace.on_entry.append(functools.partial(rules.announce, wants_gradient, is_training))
    if rules.policy.weights != "float32":
        _torch_compile.at_each_compilation(_torch_compile.hide_wide_gradients)
        _torch_compile.hide_wide_gradients()
    _traced.begin(forward.scope, rules.policy.dtype)
    return _enter_model(rules, outer)


@never_a_frame
def _in_float32(output: Any) -> Any:
    return map_tensors(_at_least_float32, output)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return converted(tensor, torch.float32) if tensor.dtype in HALVES else tensor


def forward_of(module: nn.Module) -> Forward | None:
    """Return what `attach` put on this module, if it has."""
    forward = vars(module).get("forward")
    return forward if isinstance(forward, Forward) else None


def attach(
    model: nn.Module, policy: Policy, rules: ModelRules | None = None
) -> dict[nn.Module, str | None]:
    """Make `model` and each module in it run under `policy`. Return each module's rule.

    `rules` stands in for the policy's own matching, for a caller that tries many variants of it.
    """
    paths: dict[nn.Module, list[str]] = {}
    for path, module in _own_modules(model):
        paths.setdefault(module, []).append(path)
    for complaint in unmatched(policy, (p for ps in paths.values() for p in ps)):
        warn(complaint)
    earlier = forward_of(model)
    is_same = earlier and not earlier.scope.path and earlier.rules.policy == policy
    rules = rules or (earlier.rules if earlier and is_same else ModelRules(policy))
    chosen = {}
    for module, names in paths.items():
        found = {rules.for_module(name) for name in names}
        chosen[module] = "float32" if "float32" in found else rules.for_module(names[0])
        if not isinstance(module, torch.jit.ScriptModule):
            module.forward = Forward(module, rules, names[0], chosen[module])
            fuse_loss(module)
            if _torch.has_forward_pre_hooks(module):
                _torch.replace_call(module, HookedCall(module, rules, names[0], chosen[module]))
    return chosen


@contextlib.contextmanager
def detached(model: nn.Module) -> Iterator[None]:
    """Make a model run as if it had never been prepared, for as long as this lasts."""
    found = [
        (vars(module), name, stand_in)
        for module in model.modules()
        for name, stand_in in vars(module).items()
        if isinstance(stand_in, Forward)
    ]
    if any(stand_in.rules.policy.weights != "float32" for _, _, stand_in in found):
        raise ValueError(
            "This prepared model holds half weights. Load halfwise.training.float32_state_dict "
            "into a fresh model, and use that."
        )
    try:
        for attributes, _, _ in found:
            unprepare(attributes)
        yield
    finally:
        for attributes, name, stand_in in found:
            attributes[name] = stand_in


def _own_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield every path to every module, passing over models that were prepared on their own."""
    skipped: tuple[str, ...] = ()
    for name, inner in module.named_modules(remove_duplicate=False):
        forward = forward_of(inner)
        if inner is not module and forward and not forward.scope.path:
            skipped += (f"{name}.",)
        elif not name.startswith(skipped):
            yield name, inner


def unprepare(attributes: dict[str, Any]) -> None:
    """Take the stand-ins out of a module's attributes, and put back what they replaced."""
    for name, value in [item for item in attributes.items() if isinstance(item[1], Forward)]:
        del attributes[name]
        if value.custom and not isinstance(value, HookedCall):
            attributes[name] = value.custom
