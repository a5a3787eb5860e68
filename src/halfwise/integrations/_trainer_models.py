"""The models that a trainer holds beside the one that it trains: references, teachers, rewards."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from halfwise._core import PrecisionWarning
from halfwise.integrations._accelerate import Adapter
from halfwise.runtime import forward_of


def adopt_models(trainer: Any, adapter: Adapter) -> None:
    """Put every model of a trainer under the policy."""
    trained = adapter.bare(trainer.model)
    adapter.adopt(trained)
    for model in _other_models(trainer, adapter, trained):
        with _typed_like(model, trained), warnings.catch_warnings():
            # The policy's module patterns were written for the trained model.
            warnings.filterwarnings("ignore", ".*match", PrecisionWarning)
            adapter.adopt(model)


def _other_models(trainer: Any, adapter: Adapter, trained: nn.Module) -> list[nn.Module]:
    managed = [*map(adapter.bare, trainer.accelerator._models)]
    held: list[nn.Module] = []
    for value in vars(trainer).values():
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(item, nn.Module):
                held.append(adapter.bare(item))
    # The user may have given a model of their own subclass a policy of its own.
    found = dict.fromkeys([*managed, *(model for model in held if forward_of(model) is None)])
    parts = {part for model in (trained, *found) for part in model.modules() if part is not model}
    return [
        model
        for model in found
        if model not in parts and trained not in model.modules() and any(_weights(model))
    ]


@contextlib.contextmanager
def _typed_like(model: nn.Module, trained: nn.Module) -> Iterator[None]:
    """Make `prepare`, which retypes only trained weights, give a model the right types.

    A copy of the trained model needs that model's types, or equal weights would give unequal
    results. Any other keeps the types that it has.
    """
    own, theirs = _weights(model), _weights(trained)
    is_copy = own.keys() == theirs.keys() and all(own[n].shape == theirs[n].shape for n in own)
    before = {weight: weight.requires_grad for weight in own.values()}
    try:
        for name, weight in own.items():
            if weight.is_floating_point():
                weight.requires_grad_(is_copy and theirs[name].requires_grad)
        yield
    finally:
        for weight, requires_grad in before.items():
            weight.requires_grad_(requires_grad)


def _weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return dict(model.named_parameters())
