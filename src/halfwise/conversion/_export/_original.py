"""Running the user's own model as in inference, which is what a conversion must agree with."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat import torch_export
from halfwise._core import Snapshot, first_line
from halfwise.conversion._export._calls import Arguments
from halfwise.conversion._export._programs import leaves, repeatable
from halfwise.runtime import detached


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode, and set aside any policy that it was prepared with."""
    training = [module for module in model.modules() if module.training]
    with detached(model):
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True


def attributes_kept(model: nn.Module) -> Snapshot:
    """Undo what a run sets on a model. For example, a small image shrinks Swin's window."""
    snapshot = Snapshot()
    snapshot.add_attributes(model.modules())
    return snapshot


def outputs(module: nn.Module, call: Arguments, failure: str) -> list[Any]:
    """Run a module, and leave it as it was."""
    with attributes_kept(module):
        return first_outputs(module, call, failure)


def first_outputs(module: nn.Module, call: Arguments, failure: str) -> list[Any]:
    """Run a module on copies of its buffers and of the inputs. It may build what it left lazy."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    args, kwargs = torch_export.map_only(Tensor, Tensor.clone, call)
    try:
        with repeatable(), warnings.catch_warnings(action="ignore"):
            return leaves(torch.func.functional_call(module, buffers, args, kwargs))
    except Exception as error:
        raise ValueError(f"{failure}: {first_line(error)}") from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Export warns about its own workings, and prints a partial graph when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
