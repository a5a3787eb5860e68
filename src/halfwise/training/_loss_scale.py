"""The loss scale, which lifts float16 gradients clear of underflow."""

import dataclasses
import numbers
from typing import Any, final

import torch
from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_tensors
from halfwise._core import WARM_UP, refuse_capture
from halfwise.kernels.verdict import move_scale
from halfwise.ops import HALVES
from halfwise.policy import choose


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class LossScale:
    """A dynamic loss scale: halved by an overflow, doubled after `growth_interval` good steps.

    It starts at the largest power of two that float16 holds. The floor is below 1 because a summed
    loss can have gradients that overflow unscaled.

    Args:
        initial: the first step's scale.
        floor: the lowest scale.
        ceiling: the highest scale.
        growth_interval: how many good steps in a row double it.
    """

    __module__ = "halfwise.training"

    initial: float = 2.0**15
    floor: float = 2.0**-8
    ceiling: float = 2.0**24
    growth_interval: int = 500

    def __post_init__(self) -> None:
        if not 2.0**-100 <= self.floor <= self.initial <= self.ceiling <= 2.0**100:
            raise ValueError(
                f"A loss scale needs floor <= initial <= ceiling, from 2**-100 to 2**100: {self}"
            )
        if self.growth_interval < 1:
            raise ValueError(f"growth_interval must be at least 1, not {self.growth_interval}.")


def as_loss_scale(value: object, dtype: torch.dtype) -> LossScale:
    """Read `prepare`'s argument. A fixed scale, or none, is one whose floor meets its ceiling."""
    if isinstance(value, LossScale):
        return value
    if isinstance(value, str):
        choose("loss_scale", value, ("auto",))
        if dtype == torch.float16:
            return LossScale()
        value = None
    number = 1.0 if value is None else positive_number("loss_scale", value)
    return LossScale(initial=number, floor=number, ceiling=number)


def positive_number(name: str, value: object) -> float:
    """Return `value` as a float, or raise."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or None, not {value!r}.")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above zero, or None, not {value!r}.")
    return float(value)


def scaled(output: Tensor, scale: Tensor | None) -> Tensor:
    """Return `output * scale`, in at least float32."""
    if scale is None:
        return output
    return output.to(torch.promote_types(output.dtype, torch.float32)) * scale.to(output.device)


def unscaled(grad: Tensor, scale: Tensor) -> Tensor:
    """Return `grad / scale`, in the gradient's own type."""
    scale = scale.to(grad.device)
    if grad.dtype in HALVES:
        return (grad.float() / scale).to(grad.dtype)
    if (
        grad.is_cpu
        and not grad.requires_grad
        and torch_tensors.is_ordinary(grad)
        and grad.is_contiguous()
    ):
        return torch.div(grad, scale, out=kernels.empty(grad.shape, grad.dtype))
    return grad / scale


def counter(value: Tensor | float, device: torch.device | str = "cpu") -> Tensor:
    """Return a new tensor that any later step can change in place, as a CUDA graph must."""
    with torch.inference_mode(False):
        if isinstance(value, Tensor):
            return value.to(device, copy=True)
        dtype = torch.int64 if isinstance(value, int) else torch.float32
        return torch.tensor(value, dtype=dtype, device=device)


class Scaler:
    """The scale's current value. It lives on the device, so the host never waits to update it."""

    __module__ = "halfwise.pickled"

    def __init__(self, settings: LossScale, is_auto: bool) -> None:
        self.settings = settings
        self.is_dynamic = settings.floor < settings.ceiling
        self.is_used = self.is_dynamic or settings.initial != 1
        self.awaits_float16 = is_auto and not self.is_used
        self.value, self.good_steps = counter(float(settings.initial)), counter(0)
        self._loaded = {"scale": None, "good_steps": 0}

    def __reduce__(self) -> tuple[Any, ...]:
        return Scaler, (self.settings, self.awaits_float16), self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def meet_float16(self) -> None:
        """Start an `"auto"` scale: a program can use float16 whatever its model's policy is."""
        if self.awaits_float16:
            refuse_capture("float16 has appeared, and the loss scale has yet to start", WARM_UP)
            started = Scaler(LossScale(), True)
            started.load_state_dict(self._loaded)
            vars(self).update(vars(started))

    def on(self, device: torch.device) -> Tensor:
        """Return the scale on `device`, where it then stays."""
        if self.value.device != device:
            refuse_capture("the loss scale is not yet on the loss's device", WARM_UP)
            moved = counter(self.value, device), counter(self.good_steps, device)
            self.value, self.good_steps = moved
        return self.value

    def now(self, device: torch.device | None = None) -> Tensor:
        """Return the scale in a tensor that updates leave alone, for a batch to keep."""
        value = self.value if device is None else self.on(device)
        return value.clone() if self.is_used else value

    def set(self, value: Tensor | float, good_steps: Tensor | int) -> None:
        if self.is_used:
            self.value.fill_(value)
            self.good_steps.fill_(good_steps)

    def update(self, is_good: Tensor, overflowed: Tensor) -> None:
        """Take note of a batch. One that is neither had a bad loss, which no scale can mend."""
        if not self.is_dynamic:
            return
        value, settings = self.on(is_good.device), self.settings
        limits, interval = (settings.floor, settings.ceiling), settings.growth_interval
        if move_scale(value, self.good_steps, is_good, overflowed, limits, interval):
            return
        good_steps = self.good_steps + is_good
        grows = good_steps >= interval
        value = torch.where(overflowed, value / 2, torch.where(grows, value * 2, value))
        torch.clamp(value, *limits, out=self.value)
        torch.mul(good_steps, ~(grows | overflowed), out=self.good_steps)

    def is_lowest(self, scale: float) -> bool:
        return scale <= self.settings.floor * (1 + 1e-6)

    def lower(self) -> bool:
        """Halve the scale for another try, if it is above the floor. This waits for the device."""
        if self.is_lowest(float(self.value)):
            return False
        overflowed = torch.ones((), dtype=torch.bool, device=self.value.device)
        self.update(~overflowed, overflowed)
        return True

    def state_dict(self) -> dict[str, Any]:
        scale = float(self.value) if self.is_used else None
        return {"scale": scale, "good_steps": int(self.good_steps)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = {key: state[key] for key in self._loaded}
        if self.is_dynamic and state["scale"] is not None:
            value = min(max(state["scale"], self.settings.floor), self.settings.ceiling)
            self.set(value, state["good_steps"])
