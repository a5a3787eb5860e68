"""What goes into a run: the examples, the loss function and its targets."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfwise._core import PrecisionError, has_nan, map_tensors, tensors_within
from halfwise.conversion import Example, listed, read_example_file
from halfwise.ops import HALVES

Loss = Callable[[Any, Example, int], Any]  # of an output, its example, and that one's number


def read_examples(examples: Any, device: torch.device | None) -> list[Example]:
    """Return the examples, with arrays and the contents of a file as tensors on `device`."""
    is_file = isinstance(examples, str) or hasattr(examples, "__fspath__")

    def tensor(value: Any) -> Any:
        value = _as_tensor(value, device)
        return value.to(device) if is_file and device else value

    found: list[Example] = [
        tuple(map(tensor, item))
        if isinstance(item, tuple)
        else {name: tensor(value) for name, value in item.items()}
        for item in (read_example_file(Path(examples)) if is_file else listed(examples))
    ]
    if not found:
        raise ValueError("Give at least one example. For one input, write [(x,)].")
    return found


def _as_tensor(value: Any, device: torch.device | None) -> Any:
    is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return torch.tensor(value.copy(), device=device) if is_numbers else value


def fresh(example: Example, widen: bool, detach: bool = False) -> Example:
    """Return a copy for one run: a model may write to its inputs, or extend a cache."""
    copies: dict[int, Any] = {}
    for tensor in tensors_within(example):
        dtype = torch.float32 if widen and tensor.dtype in HALVES else tensor.dtype
        copies[id(tensor)] = tensor.detach().to(dtype, copy=True)
        copies[id(tensor)].requires_grad_(tensor.requires_grad and not detach)
    try:
        return copy.deepcopy(example, dict(copies))
    except (TypeError, RuntimeError):  # It holds something that cannot be copied.
        return map_tensors(lambda tensor: copies.get(id(tensor), tensor), example)


def read_targets(targets: Any, count: int, device: torch.device | None) -> list[Any]:
    """Return one target for each of `count` examples."""
    is_single = isinstance(targets, Tensor | np.ndarray | Mapping | str)
    if is_single or not isinstance(targets, Iterable):
        raise TypeError("targets must be a list, with one for each example. For one, write [y].")
    found = [_as_tensor(target, device) for target in targets]
    if len(found) != count:
        raise ValueError(f"There are {len(found)} targets for {count} examples. Give one for each.")
    return found


def as_loss(function: Any, targets: list[Any] | None) -> Loss:
    """Return a loss function in the one form in which runs call it."""
    if not callable(function):
        raise TypeError(f"loss must be a function of the model's output, not {function!r}.")
    if targets is not None:
        return lambda output, _, number: function(output, *fresh((targets[number],), False))
    if not _wants_example(function):
        return lambda output, *_: function(output)

    def of_example(output: Any, example: Example, _: int) -> Any:
        try:
            return function(output, example)
        except Exception as error:
            error.add_note("loss got the example as its second argument. For labels, pass targets.")
            raise

    return of_example


def check_loss(loss: Any, leaves: list[Tensor]) -> None:
    """Raise unless backward can start from this value."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss must return a tensor with one element, not {found}.")
    if not loss.requires_grad or not leaves:
        raise ValueError(
            "The loss has no gradient. Check that it is computed from the output, and that the "
            "model has trainable parameters."
        )


def check_reference(
    number: int, outputs: list[Any], gradients: list[Any], are_finite: bool
) -> None:
    """Raise unless an example's float32 outputs and gradients can be compared with."""
    if not outputs and not gradients:
        raise ValueError("The model returns no tensors, so there is nothing to compare.")
    if has_nan(outputs) or not are_finite:
        what = "output has a NaN" if has_nan(outputs) else "gradient is not finite"
        raise PrecisionError(
            f"On example {number}, the model's {what} even in float32, so no policy can "
            "mend it. Check the example and the weights, or find the op with hw.audit."
        )


def _wants_example(function: Any) -> bool:
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:  # A builtin, such as `torch.sum`.
        return False
    by_place = [p for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    # A second parameter with a default, as in `lambda output, y=y:`, is not for the example.
    return any(p.default is p.empty or p.name == "example" for p in by_place[1:2])
