"""Trial runs of the user's model that leave no trace, for `tune` and `compare`."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfwise._core import Found, PrecisionWarning, saved_random_state, warn
from halfwise.conversion import Example
from halfwise.diagnosis._trial._fixed_noise import FixedNoise, backward
from halfwise.diagnosis._trial._stand_ins import StandIns
from halfwise.diagnosis._trial._values import (
    Loss,
    as_loss,
    check_loss,
    check_reference,
    fresh,
    read_examples,
    read_targets,
)
from halfwise.policy import Policy, unmatched_modules
from halfwise.runtime import outside_policy

__all__ = [
    "FixedNoise", "Loss", "StandIns", "Trial", "backward", "check_loss", "check_reference", "fresh",
    "trial",
]  # fmt: skip


class Trial(NamedTuple):
    """What the runs work with."""

    stand_ins: StandIns
    examples: list[Example]
    loss: Loss | None


@contextlib.contextmanager
def trial(
    model: nn.Module,
    examples: Any,
    loss: Callable[..., Tensor] | None,
    targets: Iterable[Any] | None,
    policies: Iterable[Policy],
) -> Iterator[Trial]:
    """Read the user's arguments. When the block ends, all that they lead to is as it was."""
    if loss is None and targets is not None:
        raise TypeError("targets are for a loss. Give one too, as in loss=F.cross_entropy.")
    for policy in policies:
        paths = (path for path, _ in model.named_modules(remove_duplicate=False))
        for complaint in unmatched_modules(policy.modules, paths):
            warn(complaint)
    end = contextlib.ExitStack()
    with outside_policy(), torch.inference_mode(False), torch.no_grad(), end:
        end.callback(saved_random_state())  # A `DataLoader` of examples draws a seed.
        stand_ins = StandIns(model)
        inputs = read_examples(examples, stand_ins.device)
        labels = None if targets is None else read_targets(targets, len(inputs), stand_ins.device)
        objective = None if loss is None else as_loss(loss, labels)
        stand_ins.snapshot.add([Found(loss), Found((inputs, labels), is_state=True)])
        end.callback(stand_ins.restore)  # Ctrl-C may cut short the restoring after a run.
        # The policies that are tried and dropped have nothing to tell the user.
        with warnings.catch_warnings(action="ignore", category=PrecisionWarning), _uncompiled():
            # A compiled module in the loss warns of our global hook, though it runs eagerly here.
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            yield Trial(stand_ins, inputs, objective)


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Run compiled parts eagerly, as a policy does, without importing the compiler for it."""
    is_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_in_use else contextlib.nullcontext()
