"""Running the user's own model as in inference, which is what a conversion must agree with."""

import contextlib
import functools
import inspect
import io
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat import torch_export
from halfwise._core import Snapshot, first_line, tensors_within
from halfwise.conversion._export._cache_objects import is_cache, needs_plain_form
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
    return leaves(result_of(module, call, failure))


def result_of(module: nn.Module, call: Arguments, failure: str) -> Any:
    """Run a module on copies of its buffers and of the inputs. It may build what it left lazy."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    args, kwargs = torch_export.map_only(Tensor, Tensor.clone, call, needs_plain_form)
    try:
        with _state_kept(module), repeatable(), warnings.catch_warnings(action="ignore"):
            result = torch.func.functional_call(module, buffers, args, kwargs)
            return torch_export.map_only(Tensor, Tensor.clone, result, is_cache)
    except Exception as error:
        raise ValueError(f"{failure}: {first_line(error)}") from error


@contextlib.contextmanager
def exporting(model: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """Get a model ready for export with these arguments by name, and undo what tracing leaves."""
    signature = inspect.signature(model.forward)
    plain = [tensor for tensor in _held(model) if not tensor.requires_grad]
    with attributes_kept(model):
        # Export cannot give dynamic shapes to what arrives through `**kwargs`.
        if extra := [name for name in names if name not in signature.parameters]:
            formals = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
            formals += [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in extra]
            forward = functools.partial(model.forward)
            vars(forward)["__signature__"] = signature.replace(parameters=formals)
            vars(model)["forward"] = forward
        try:
            yield
        finally:
            for tensor in plain:
                if tensor.requires_grad:  # A traced write has put it in an autograd graph.
                    tensor.detach_()


def _held(model: nn.Module) -> list[Tensor]:
    """Return the tensors of a model that are not parameters, also those in a static cache."""
    held = {id(value): value for module in model.modules() for value in vars(module).values()}
    tensors = (t for t in set(tensors_within([*held.values()])) if type(t) is Tensor)
    return [t for t in tensors if t.layout == torch.strided and not (t.is_quantized or t.is_nested)]


def _state_kept(model: nn.Module) -> Snapshot:
    snapshot = Snapshot()
    for tensor in _held(model):
        snapshot.add_values(tensor)
    return snapshot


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
