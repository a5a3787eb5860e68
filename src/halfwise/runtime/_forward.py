"""What a prepared module runs in place of its `forward`."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from halfwise._compat import (
    require,
    torch_autograd,
    torch_compile,
    torch_dispatch,
    torch_modules,
    torch_tensors,
)
from halfwise._compat.torch_compile import never_a_frame, not_a_frame
from halfwise._core import is_capturing, map_tensors, tensors_in
from halfwise.ops import HALVES, converted
from halfwise.policy import Args, Policy
from halfwise.runtime import _loss_only, _peft
from halfwise.runtime._adapters import fused_forward
from halfwise.runtime._compiler import compiler, expect_compilation, expect_half_weights
from halfwise.runtime._flags import half_types
from halfwise.runtime._gradient_hooks import unscale_for_hooks
from halfwise.runtime._handle import Handle
from halfwise.runtime._large_weights import holders_of_large_weights
from halfwise.runtime._mode import Mode, current_mode, current_scope, entered, outside_policy
from halfwise.runtime._readers import is_transformed
from halfwise.runtime._results import expect_backward
from halfwise.runtime._scope import OUTPUT_RULES, Rules, Scope

_count_modes, _mode_at = torch_dispatch.count_function_modes, torch_dispatch.function_mode_at
_frame_callback = torch_compile.frame_callback

# Like models start from one function, and so share its graphs. Those go when the last model does.
_FRAMES: weakref.WeakValueDictionary[Any, Callable[..., Any]] = weakref.WeakValueDictionary()

# Takes the tensors that a forward pass returns.
Ending = Callable[[list[Tensor]], None]


class Watcher(Protocol):
    def begin(
        self, module: nn.Module, wants_gradient: bool, has_float16: bool, is_compiled: bool
    ) -> Ending | None:
        """Called when code outside a model enters it, or one of its modules."""


class ModelRules(Rules):
    """The rules of one prepared model."""

    __module__ = "halfwise.pickled"

    def __init__(self, policy: Policy) -> None:
        require("a policy")
        super().__init__(policy)
        self.watcher: Watcher | None = None
        self.frames: dict[type, Callable[..., Any]] = {}
        # Stands for the model among the inputs of a compiled graph, which others may share.
        self.token = torch.empty(0, dtype=torch.uint8, device="cpu")
        vars(self.token)["rules"] = weakref.ref(self)
        self.root: Callable[[], nn.Module | None] = lambda: None
        # The sum of the weights' versions when their range was last checked, if that still holds.
        self.checked_at: int | None = None
        # Unless something reads a scope's path, modules with one rule have equal scopes.
        self.wants_paths = policy.strict
        self.tree: torch_modules.ModuleTree | None = None  # as `adopt_adapters` last saw it
        self.drops_logits = policy.outputs == "loss"

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelRules, (self.policy,), {"watcher": self.watcher}

    def scope_at(self, path: str, rule: str | None) -> Scope:
        """Return the scope of one of the model's modules."""
        return Scope(self, self.policy.strict, self, path if self.wants_paths else "", rule)

    def begin(
        self, module: nn.Module | None, wants_gradient: bool, has_float16: bool
    ) -> Ending | None:
        """Note that code outside the model is entering a module; `None` in a compiled graph."""
        root = self.root()
        is_compiled, module = module is None, root if module is None else module
        if module is None or not torch_tensors.is_ordinary():
            # The watcher does not follow a `torch.func` transform, whose gradients need care too.
            is_refined = self.refines and wants_gradient and not is_compiled
            return expect_backward if is_refined and is_transformed() else None
        # Training changes every version, so there a loss that is not finite asks for the check.
        is_due = self.checked_at is None or (module is root and not wants_gradient)
        if is_due and root is not None and self.policy.dtype == torch.float16:
            self.check_range(root)
        if self.watcher is None or not (wants_gradient or module.training):
            return None
        return self.watcher.begin(module, wants_gradient, has_float16, is_compiled)

    def adopt_adapters(self) -> None:
        """Give the layers that PEFT has added since `prepare` the rules of those that they wrap."""
        if (root := self.root()) is None or (self.tree and self.tree.is_current(root)):
            return
        self.tree = torch_modules.ModuleTree(root)
        for home, wrapper in root.named_modules():
            if _peft.is_peft(wrapper):
                for path, module in wrapper.named_modules(prefix=home):
                    if not stand_ins(module) and (rule := self.for_module(path)):
                        vars(module)[Forward.attribute] = Forward(module, self, path, rule)

    def check_range(self, root: nn.Module) -> None:
        """Run in float32 each module that has a weight beyond float16's range."""
        if is_capturing():  # Nothing can be read, so a CUDA graph keeps the types that it finds.
            return
        with outside_policy(writes_weights=False):
            versions = sum(
                map(torch_tensors.version, filter(torch_tensors.is_ordinary, root.parameters()))
            )
            if versions == self.checked_at:
                return
            self.checked_at, large = versions, holders_of_large_weights(root)
        for module in root.modules():
            for stand_in in stand_ins(module).values():
                if stand_in.rules is self:
                    rule = "float32" if module in large else stand_in.rule
                    stand_in.scope = self.scope_at(stand_in.path, rule)


class Forward:
    """Stands as a module's `forward`, and runs the real one under the model's policy.

    Hooks could not do this: they miss a direct call of `forward`, and after a `KeyboardInterrupt`
    they would leave the policy switched on.
    """

    __module__ = "halfwise.pickled"
    attribute = "forward"

    def __init__(self, module: nn.Module, rules: ModelRules, path: str, rule: str | None) -> None:
        earlier = vars(module).get(self.attribute)
        custom = earlier.custom if isinstance(earlier, Forward) else earlier
        if custom == types.MethodType(type(module).forward, module):
            custom = None  # Another library has put the class's own back, which may be fused.
        state = {"module": module, "rules": rules, "path": path, "rule": rule, "custom": custom}
        self.__setstate__(state)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("module", "rules", "rule", "custom", "path")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        module, rules, path = state["module"], state["rules"], state["path"]
        self.rules: ModelRules = rules
        self.rule: str | None = state["rule"]
        self.custom: Any = state["custom"]
        self.handle = Handle(module, self.attribute)
        self.fused = fused_forward(module, rules.policy)
        # The code that `torch.fx` generates belongs to no module.
        home = getattr(type(module).forward, "__module__", None) or ""
        self.is_stock = home.startswith("torch.")
        self.path: str = path
        self.scope = rules.scope_at(path, self.rule)
        self._is_float16 = rules.policy.dtype is torch.float16
        # What a call needs if it leaves the scope as it is. Without it, the call goes the long way.
        self._bare: Callable[[], Any] | None = (
            None if self.custom or self.attribute != "forward" or not path else self.handle.owner
        )
        real = self.custom or self.fused or getattr(type(module), self.attribute)
        for name in ("__name__", "__qualname__", "__code__", "__globals__"):
            if hasattr(real, name):  # `__getattr__` would slow every other lookup on this object.
                vars(self)[name] = getattr(real, name)
        self._was_in_island = False
        self._is_root = not path and self.attribute == "forward"
        self._refreshes = not path and rules.policy.weights == "master"
        if not path:
            rules.root = weakref.ref(module)
        # A copy of a `GraphModule` takes only some of its attributes.
        vars(module).setdefault(self.attribute, self)

    @property
    def module(self) -> nn.Module:
        return self.handle.get()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The real `forward`. `inspect.signature` follows this name."""
        module = self.handle.get()
        return self.custom or self.fused or types.MethodType(type(module).forward, module)

    # `torch.compile(model)` runs this eagerly, and compiles the real `forward` under its scope.
    @not_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return compiler().call_module(self, args, kwargs)
        if (
            _count_modes()
            and type(mode := _mode_at(0)) is Mode
            and mode.scope == self.scope
            and (bare := self._bare)
            and (module := bare()) is not None
            and _frame_callback() is None
            and not (self._is_float16 and torch_modules.has_forward_hooks(module))
        ):
            if self.fused:
                return self.fused(*args, **kwargs)
            return type(module).forward(module, *args, **kwargs)
        if (mode := current_mode()) and mode.scope.owner is self.rules:
            return self._call_inside(mode, args, kwargs)
        forward, block, widens, ending = self._enter(args)
        if _frame_callback() is not None and (self.is_stock or self.drops_logits()):
            forward = self._with_frame(forward)
        try:
            block.__enter__()
            self._begin_pass()
            output = forward(*args, **kwargs)
            block.__exit__()
        except BaseException:  # Not `with`: Ctrl-C may land as the block begins or ends.
            block.__exit__()
            raise
        return ended(output, widens, ending) if widens or ending else output

    @not_a_frame
    def _call_inside(self, mode: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        """Run a module that its own model calls. Only the scope changes, and it does so cheaply."""
        outer, forward = mode.scope, self._callable()
        if self.is_stock and torch_compile.frame_callback() is not None:
            forward = self._with_frame(forward)
        try:
            mode.move_to(inner_scope(outer, self))
            output = forward(*args, **kwargs)
            if self._is_float16:
                self._expect_gradient_hooks(output)
            return output
        finally:
            mode.move_to(outer)

    @never_a_frame
    def _expect_gradient_hooks(self, output: Any) -> None:
        """A result that a forward hook keeps may be given a hook later, outside the policy."""
        if torch_modules.has_forward_hooks(self.module):
            with torch_dispatch.without_modes():
                for tensor in tensors_in(output):
                    unscale_for_hooks(tensor)

    @never_a_frame
    def _callable(self) -> Callable[..., Any]:
        return self._without_logits if self.drops_logits() else self.__wrapped__

    @never_a_frame
    def drops_logits(self) -> bool:
        """Tell whether this is a whole model that is to return its loss alone."""
        return self._is_root and self.rules.drops_logits

    @not_a_frame
    def _without_logits(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return compiler().call_without_logits(self, args, kwargs)
        if _frame_callback() is not None:  # The model is compiled, but not as one graph.
            return self.__wrapped__(*args, **kwargs)
        return _loss_only.run(current_mode(), self.module, self.__wrapped__, args, kwargs)

    @never_a_frame
    def _enter(self, args: Args) -> tuple[Callable[..., Any], entered, bool, Ending | None]:
        outer, rules = current_scope(), self.rules
        wants_gradient = needs_graph(args)
        if not wants_gradient and (mode := current_mode()):
            # A server may stay in a block while a thread loads weights.
            mode.copies.clear_unwatched()
        if rules.policy.modules:
            rules.adopt_adapters()
        ending = rules.begin(self.module, wants_gradient, uses_float16(rules))
        if rules.policy.weights == "stochastic":
            expect_half_weights()
        expect_compilation(is_in_scope=outer is not None)
        # A checkpoint that reruns in backward turns autocast off whether or not it was an island.
        if outer is not None or not torch_autograd.is_in_backward():
            self._was_in_island = is_in_island(outer)
        block = entered(self.scope, rules.policy.dtype, self._was_in_island)
        return self._callable(), block, enter_model(rules, outer), ending

    @never_a_frame
    def _begin_pass(self) -> None:
        if (mode := current_mode()) is None:
            return
        mode.begin_pass()
        # On a GPU, nothing tells whether a copy is stale, and launches are dear.
        if self._refreshes and not mode.copies.holds():
            with torch_dispatch.without_modes():
                first = next(self.module.parameters(), None)
                if first is not None and not first.is_cpu:
                    mode.copies.refresh(self.module.parameters(), self.rules.policy.dtype)

    @never_a_frame
    def _with_frame(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Give Dynamo a frame to start from. It starts from none in PyTorch's own modules.

        A layer that runs eagerly because of a graph break gets none: it is not worth a graph.
        """
        outer = current_scope()
        if outer and outer.owner is self.rules and not torch_compile.is_call_compiled():
            return forward
        frames, kind = self.rules.frames, type(self.module)
        if kind not in frames:
            fresh = torch_compile.with_own_graphs(_framed)
            frames[kind] = _FRAMES.setdefault((self.rules.policy, kind, repr(self.module)), fresh)
        return functools.partial(frames[kind], forward)

    def traceable(self) -> Callable[..., Any]:
        """Return `__wrapped__`, without the method object that Dynamo cannot make."""
        module = self.module
        return self.custom or self.fused or functools.partial(type(module).forward, module)


class HookedCall(Forward):
    """Stands as a module's whole call, so that its hooks run under the policy too.

    The older `spectral_norm` and `weight_norm` compute a weight in a hook.
    """

    __module__ = "halfwise.pickled"
    attribute = torch_modules.MODULE_CALL.co_name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return torch_modules.call_with_hooks(self.module)

    def traceable(self) -> Callable[..., Any]:
        return functools.partial(torch_modules.run_with_hooks, self.module)


def forward_of(module: nn.Module) -> Forward | None:
    """Return what `attach` put on this module, if it has."""
    forward = vars(module).get("forward")
    return forward if isinstance(forward, Forward) else None


def stand_ins(module: nn.Module) -> dict[str, Forward]:
    """Return the module's stand-ins, under whichever names other libraries have moved them to."""
    return {name: value for name, value in vars(module).items() if isinstance(value, Forward)}


def _framed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def needs_graph(args: Args) -> bool:
    """Tell whether a backward pass may follow a call with these arguments."""
    # A reentrant checkpoint runs without gradients now, and with them in backward.
    return torch.is_grad_enabled() or any(isinstance(a, Tensor) and a.requires_grad for a in args)


def uses_float16(rules: ModelRules) -> bool:
    """Tell whether the model, or the code that calls it, computes in float16."""
    return rules.policy.dtype == torch.float16 or torch.float16 in half_types()


def is_in_island(outer: Scope | None) -> bool:
    """Tell whether the devices that have autocast off were asked to."""
    if outer is None:
        return torch_dispatch.autocast_depth() > 0 and not half_types()
    return outer.rules.policy.dtype != torch.float32


@never_a_frame
def inner_scope(outer: Scope, forward: Forward) -> Scope:
    """Return the scope of a module that is called from inside its own model."""
    own = forward.scope
    if outer.rules is own.rules and outer.strict == own.strict:
        return own
    rule = own.rule if outer.rules is own.rules else outer.rules.for_module(forward.path)
    rule = rule or (own.rule if own.rule in OUTPUT_RULES else None)
    return outer._replace(path=forward.path, rule=rule)


def enter_model(rules: ModelRules, outer: Scope | None) -> bool:
    """Note a call from outside the model. Return whether its results should become float32."""
    if outer is not None and outer.rules.policy.modules == rules.policy.modules:
        outer.rules.is_checked = True
    is_alone = outer is None or outer.rules.policy.dtype == torch.float32
    return is_alone and rules.policy.dtype != torch.float32


@never_a_frame
def ended(output: Any, widens: bool, ending: Ending | None) -> Any:
    """Return a model's results as its caller gets them."""
    if widens:
        output = map_tensors(_at_least_float32, output)
    if ending is not None:
        ending(tensors_in(output))
    return output


def _at_least_float32(tensor: Tensor) -> Tensor:
    return converted(tensor, torch.float32) if tensor.dtype in HALVES else tensor
