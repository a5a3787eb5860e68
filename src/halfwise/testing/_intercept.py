"""Stepping into every op of a run: to make it float64, to fix its random draws, or to watch it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from halfwise._compat import torch_dispatch, torch_modules
from halfwise._core import map_tensors, tensors_in
from halfwise.policy import Args, Kwargs, Trait, kernel_name
from halfwise.runtime import autocast
from halfwise.testing._isolation import Surroundings
from halfwise.testing._tensors import address

NextStep = Callable[[Any, Args, Kwargs], Any]
# A step is given the next step to call, and an ATen op with its arguments.
Step = Callable[[NextStep, Any, Args, Kwargs], Any]

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    **dict.fromkeys((torch.complex32, torch.complex64), torch.complex128),
}


def op_name(func: Any) -> str:
    """Return `add` for `aten.add_.Tensor`."""
    return kernel_name(func.__name__.partition(".")[0])


class Intercept(torch_dispatch.DispatchMode):
    """Passes each ATen call through `steps`, the first outermost."""

    def __init__(self, steps: list[Step]) -> None:
        super().__init__()
        self._call: NextStep = lambda func, args, kwargs: func(*args, **kwargs)
        for step in reversed(steps):
            self._call = functools.partial(step, self._call)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with torch_dispatch.without_modes(), torch_dispatch.without_autocast():
            return self._call(func, args, kwargs or {})


def widen(call: NextStep, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run an op in float64, whatever its inputs are and whatever type it is asked for."""
    if func.is_view:
        return call(func, args, kwargs)
    originals: dict[int, Tensor] = {}

    def wide(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if isinstance(value, Tensor) and value.dtype in _WIDER:
            dtype = _WIDER[value.dtype]
            is_lazy_zero = value.layout == torch.strided and not value.data_ptr()
            copy = torch.zeros_like(value, dtype=dtype) if is_lazy_zero else value.to(dtype)
            originals[id(copy)] = value
            return copy
        return value

    args, kwargs = map_tensors(wide, (args, kwargs), (Tensor, torch.dtype))
    result = call(func, args, kwargs)
    if id(result) in originals:  # It was in place.
        return originals[id(result)].copy_(result)
    return map_tensors(wide, result)


class _WidenArguments(TorchFunctionMode):
    """Widens closed-over tensors before a composite op can object to mixed types."""

    def __init__(self, surroundings: Surroundings | None) -> None:
        self._surroundings = surroundings
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if self._surroundings:
            self._surroundings.add_attributes(torch_modules.running_modules())
        args, kwargs = map_tensors(self._wide, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _wide(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype not in _WIDER:
            return value
        if id(value) not in self._copies:
            with torch.enable_grad():
                self._copies[id(value)] = value, value.to(_WIDER[value.dtype])
        return self._copies[id(value)][1]


@contextlib.contextmanager
def float64_calls(surroundings: Surroundings | None) -> Iterator[None]:
    """The part of a float64 run that sits above autograd; `widen` is the rest."""
    # A policy entered later reuses this one's mode, so ours stays first in line.
    with autocast("float32"), _WidenArguments(surroundings):
        yield


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Avoid the fused kernels that hide their random draws and have no second derivative."""
    has_gpu = torch.cuda.is_initialized()
    no_cudnn = torch.backends.cudnn.flags(enabled=False) if has_gpu else contextlib.nullcontext()
    with no_cudnn, sdpa_kernel(SDPBackend.MATH):
        yield


def same_draws(call: NextStep, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Draw the same random numbers for every dtype and device, which PyTorch does not."""
    name = op_name(func)
    if name == "native_dropout" and args[2] is not False and args[1] < 1:
        source, kept = args[0], 1 - args[1]
        mask = torch.empty(source.shape, dtype=torch.float32, device="cpu").bernoulli_(kept)
        mask = mask.to(source.device, torch.bool)
        return source * mask / kept, mask
    if name not in Trait.DRAWS or "out" in kwargs:
        return call(func, args, kwargs)

    def on_cpu(value: Any) -> Any:
        if isinstance(value, Tensor):
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            return value.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float32
        return torch.device("cpu") if isinstance(value, torch.device) else value

    without_generator = {k: None if k == "generator" else v for k, v in kwargs.items()}
    moved = map_tensors(on_cpu, (args, without_generator), (Tensor, torch.dtype, torch.device))
    drawn = func(*moved[0], **moved[1])
    if drawn.dtype == torch.float32:
        drawn.view(torch.int32).bitwise_and_(-(2**16))  # Now exact in both half types.
    like = next(iter(tensors_in(args)), drawn)
    if func.__name__.partition(".")[0].endswith("_"):
        return like.copy_(drawn)
    dtype = kwargs.get("dtype") or (like if drawn.is_floating_point() else drawn).dtype
    return drawn.to(kwargs.get("device") or like.device, dtype)


class Survey:
    """Finds out whether a run draws random numbers, and which tensors it takes from outside."""

    def __init__(self, surroundings: Surroundings) -> None:
        self.is_random = False
        self._surroundings = surroundings
        self._own: set[int] = set()

    def own(self, value: Any) -> None:
        """Note tensors that belong to the run."""
        self._own.update(map(address, tensors_in(value)))

    def __call__(self, call: NextStep, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = op_name(func)
        self.is_random |= name in Trait.DRAWS or name == "native_dropout"
        if name != "lift_fresh":  # `torch.tensor(...)`
            for tensor in tensors_in((args, kwargs)):
                if address(tensor) and address(tensor) not in self._own:
                    self._surroundings.note_tensor(tensor)
        result = call(func, args, kwargs)
        if not func.is_view or name == "lift_fresh":
            self.own(result)
        return result
