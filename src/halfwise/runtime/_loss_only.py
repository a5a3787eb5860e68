"""A forward pass in which a language model's loss is computed without its logits."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfwise._compat import torch_dispatch, torch_modules, torch_tensors
from halfwise._core import map_tensors
from halfwise.ops import (
    HALVES,
    Deferred,
    General,
    Handler,
    Head,
    circumstances,
    converted,
    defer,
    half_linear,
    half_type,
    real,
    through,
    wide_linear,
)
from halfwise.policy import Args, Kwargs
from halfwise.runtime._scope import OUTPUT_LAYER


class Pass:
    """The logits that one forward pass has put off."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._circumstances = model, circumstances()
        self.families: list[Any] = []

    def takes(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """Tell whether this call of an output layer gives logits that can wait."""
        if not (
            weight.ndim == 2
            and input.shape[-1:] == weight.shape[1:]
            and (bias is None or bias.shape == weight.shape[:1])
            and all(t is None or t.dtype in (*HALVES, torch.float32) for t in (input, weight, bias))
            and circumstances() == self._circumstances
            and len(weight) in _vocabularies(self._model)
        ):
            return False
        # A hook would read them, and FSDP's frees the weight first.
        hooked = (m for m in self._model.modules() if torch_modules.has_forward_hooks(m))
        return not any(m is not self._model and _holds_output_layer(m) for m in hooked)


class Guarded:
    """Stands for the mode's table from when logits are put off until the pass ends."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __getitem__(self, func: Callable[..., Any]) -> Handler:
        handler = self._table[func]

        def guarded(args: Args, kwargs: Kwargs, mode: Any) -> Any:
            def usual(args: Args, kwargs: Kwargs) -> Any:
                return handler(args, kwargs, mode) if callable(handler) else func(*args, **kwargs)

            return through(func, usual, args, kwargs)

        return guarded


def run(
    mode: Any, model: nn.Module, forward: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    """Call `forward`. Logits that only its loss has read come back as `None`."""
    outer, this = mode.loss_only, Pass(model)
    try:
        mode.loss_only = this
        output = forward(*args, **kwargs)
    finally:
        mode.loss_only = outer
        mode.set_scope(mode.scope)
    if this.families:
        output = without_empty_fields(map_tensors(_returned, output, Deferred))
        for family in this.families:  # The model may have kept some, and its weights will change.
            family.make_real()
    return output


def deferring(general: General, usual: Handler, args: Args, kwargs: Kwargs, mode: Any) -> Any:
    """Handle `F.linear` in an output layer."""
    if mode.loss_only is None or kwargs or len(args) < 2:
        return usual(args, kwargs, mode)
    input, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
    if not (
        torch_tensors.is_ordinary(input, weight, bias)
        and (half := half_type(input))
        and mode.loss_only.takes(input, weight, bias)
    ):
        return usual(args, kwargs, mode)
    settings = general.settings
    with torch_dispatch.without_autocast():
        factor = (
            weight if weight.dtype == half else mode.narrow(weight, half, settings.keeps_copies)
        )
        if factor is not None:
            # The copy is safe from whatever the model goes on to write.
            head = Head(input.to(half, copy=True), weight, bias, factor)
            logits = defer(head, wide_linear if len(weight) <= settings.wide_up_to else _rounded)
            mode.loss_only.families.append(logits.recipe.family)
            mode.set_scope(mode.scope)
            return logits
    return usual(args, kwargs, mode)


def _rounded(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    args = input, weight, None if bias is None else bias.to(input.dtype)
    result = half_linear(*args)
    return converted(F.linear(*args) if result is NotImplemented else result, torch.float32)


def _returned(logits: Deferred) -> Tensor | None:
    family = logits.recipe.family
    return None if family.has_loss and not family.is_real else real(logits)


def without_empty_fields(output: Any) -> Any:
    """Transformers' results are both dataclasses and dicts, and have no key for a `None`."""
    if isinstance(output, OrderedDict) and dataclasses.is_dataclass(output):
        for key in [key for key, value in output.items() if value is None]:
            OrderedDict.__delitem__(output, key)
    return output


def _vocabularies(model: nn.Module) -> set[int]:
    """Return the sizes that an output layer has if it predicts tokens."""
    for module in model.modules():  # Where a model says so, its tables of positions do not count.
        if (find := getattr(type(module), "get_output_embeddings", None)) is not None:
            return {getattr(find(module), "out_features", 0)}
    return {table.num_embeddings for table in model.modules() if isinstance(table, nn.Embedding)}


def _holds_output_layer(module: nn.Module) -> bool:
    forwards = (vars(part).get("forward") for part in module.modules())
    # Another library's wrapper around a `forward` hides its rule.
    return any(getattr(forward, "rule", OUTPUT_LAYER) == OUTPUT_LAYER for forward in forwards)
