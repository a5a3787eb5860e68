"""What a step needs to be captured in a CUDA graph, and what must then stay where it is."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from halfwise._core import WARM_UP, refuse_capture
from halfwise.ops import HALVES
from halfwise.runtime import note_in_graph

# These choose among PyTorch's ways to compute one update.
_NOT_SETTINGS = frozenset({"foreach", "fused", "capturable"})


def is_on_device(value: object) -> bool:
    """Tell whether this is a tensor that the host could read only by waiting."""
    return isinstance(value, Tensor) and not value.is_cpu


def has_rate_on_device(optimizer: Any) -> bool:
    return any(is_on_device(group.get("lr")) for group in getattr(optimizer, "param_groups", ()))


def check_step(stepper: Any, weights: Sequence[Tensor], is_fused: bool) -> None:
    """Refuse a step that a replay would get wrong. `weights` are those that have a gradient."""
    optimizer, replays = stepper.optimizer(), stepper.history.replays
    if any(weight.is_cpu for weight in weights):
        refuse_capture("it would update a weight on the CPU", "Move the whole model to the GPU.")
    if replays is None or stepper.count.device != replays.device:
        refuse_capture("the optimizer has yet to put its counters on the GPU", WARM_UP)
    if any(weight.device != replays.device for weight in weights):
        refuse_capture("its weights are on several devices", "Use an optimizer for each device.")
    if not (is_fused or all(group.get("capturable") for group in optimizer.param_groups)):
        refuse_capture(
            f"this {type(optimizer).__name__} would run its own code, which is not capturable",
            "Make it with capturable=True, or use plain AdamW, Adam or SGD, with dense gradients, "
            "under a half policy.",
        )
    for group in optimizer.param_groups:
        is_scheduled = stepper.history.has_scheduler or "initial_lr" in group
        if is_scheduled and not is_on_device(group.get("lr")):
            refuse_capture(
                "a scheduler sets the learning rate, and replays would keep the present one",
                'Make the optimizer with lr=torch.tensor(rate, device="cuda").',
            )
        for key in optimizer.defaults.keys() - {"lr"} if is_fused else ():
            if any(map(is_on_device, _parts(group.get(key)))):
                refuse_capture(f"the host would read {key!r} from the GPU", "Give it as a number.")


def settings_reader(stepper: Any) -> Callable[[], dict[str, Any]]:
    """Return a function that gives, by name, the settings that a graph would keep."""
    return functools.partial(_settings, weakref.ref(stepper))


def _settings(reference: Callable[[], Any]) -> dict[str, Any]:
    if (stepper := reference()) is None or (optimizer := stepper.optimizer()) is None:
        return {}
    found = {"max_grad_norm": stepper.max_grad_norm, "loss_scale": stepper.scaler.value}
    for number, group in enumerate(optimizer.param_groups):
        for key in (key for key in optimizer.defaults if key not in _NOT_SETTINGS):
            parts = _parts(group.get(key))
            for place, part in enumerate(parts):
                name = f"param_groups[{number}][{key!r}]" + f"[{place}]" * (len(parts) > 1)
                found[name] = part.tolist() if isinstance(part, Tensor) and part.is_cpu else part
    return found


def _parts(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


class Addresses:
    """The tensors from before a capture that its replays use. They are neither freed nor moved."""

    def __init__(self) -> None:
        self._kept: dict[int, Tensor] = {}
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._rates: dict[int, Tensor] = {}

    def keep_gradients(self, weights: Sequence[Tensor], are_zeroed: bool) -> None:
        """Take note of the gradients that a captured backward pass will add to."""
        for weight in weights:
            if (grad := weight.grad) is not None:
                self._kept[id(grad)] = grad
                if weight.dtype in HALVES and not are_zeroed:
                    refuse_capture(
                        "a half weight has a gradient from before, whose sum would move to float32",
                        "Call optimizer.zero_grad() before the backward pass.",
                    )

    def keep_step(self, stepper: Any) -> None:
        """Take note of what a captured step reads and writes."""
        optimizer = stepper.optimizer()
        for tensor in stepper.count, stepper.scaler.value, stepper.scaler.good_steps:
            self._kept[id(tensor)] = tensor
        for group in optimizer.param_groups:
            for weight in group["params"]:
                note_in_graph(weight)
        for weight, entry in optimizer.state.items():
            if isinstance(weight, Tensor) and weight.grad is not None:
                tensors = {key: value for key, value in entry.items() if is_on_device(value)}
                earlier = self._state.get(weight, {})
                self._kept |= {id(t): t for key, t in earlier.items() if tensors.get(key) is not t}
                self._state[weight] = tensors
        self._rates |= rates_on_device(optimizer)

    def take_back(self, optimizer: optim.Optimizer) -> None:
        """Move state that a load or an eager step has replaced into the tensors that graphs use."""
        put_rates_back(optimizer, self._rates)
        for weight, tensors in self._state.items():
            entry = optimizer.state[weight]
            for key, tensor in tensors.items():
                if (value := entry.get(key)) is None:  # The state is from before the first step.
                    entry[key] = tensor.zero_()
                elif value is not tensor:
                    entry[key] = tensor.copy_(torch.as_tensor(value))


def rates_on_device(optimizer: optim.Optimizer) -> dict[int, Tensor]:
    """Return the learning rates that are on a device, by their group's number."""
    groups = enumerate(optimizer.param_groups)
    return {number: group["lr"] for number, group in groups if is_on_device(group.get("lr"))}


def put_rates_back(optimizer: optim.Optimizer, rates: dict[int, Tensor]) -> None:
    """Make these tensors their groups' learning rates again, with the values that those have."""
    for number, rate in rates.items():
        group = optimizer.param_groups[number]
        if (value := group["lr"]) is not rate:
            group["lr"] = rate.fill_(value.reshape(()) if isinstance(value, Tensor) else value)


@contextlib.contextmanager
def undone_unless(
    is_good: Tensor, optimizer: optim.Optimizer, weights: Sequence[Tensor]
) -> Iterator[None]:
    """Skip on the device for an optimizer that cannot: let it step, and then choose the values."""
    entries = {weight: dict(optimizer.state.get(weight, ())) for weight in weights}
    state = [(w, k, v) for w, entry in entries.items() for k, v in entry.items() if is_on_device(v)]
    targets = [*weights, *(value for _, _, value in state)]
    before = [target.clone() for target in targets]
    try:
        yield
    finally:
        after = {weight: optimizer.state.pop(weight, {}) for weight in weights}
        optimizer.state.update({weight: entry for weight, entry in entries.items() if entry})
    if any(entry.keys() != after[weight].keys() for weight, entry in entries.items()):
        refuse_capture(
            "the optimizer has yet to make its state",
            "Take eager steps first, until optimizer.last_step.applied is true.",
        )
    for weight, entry in entries.items():
        for key, value in entry.items():
            is_tensor = isinstance(value, Tensor)
            if not is_on_device(value) and (is_tensor or value != after[weight][key]):
                refuse_capture(
                    f"{type(optimizer).__name__} keeps {key!r} on the host",
                    "Use an optimizer that has all its state on the GPU.",
                )
    results = [*weights, *(after[weight][key] for weight, key, _ in state)]
    for target, new, old in zip(targets, results, before, strict=True):
        torch.where(is_good, new.to(target.dtype), old, out=target)
