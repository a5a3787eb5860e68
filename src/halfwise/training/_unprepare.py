"""Taking a trained model back to plain PyTorch."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from halfwise.ops import HALVES
from halfwise.runtime import NARROWED, detach, drop_kept_copy, outside_policy
from halfwise.training._owners import drop_note
from halfwise.training._weight_types import widen

Model = TypeVar("Model", bound=nn.Module)


def unprepare(model: Model) -> Model:
    """Return the model as plain PyTorch, with nothing of halfwise in it, for export and serving.

    Args:
        model: changed in place. Weights that were rounded stochastically become float32.

    Example:
        >>> torch.save(hw.unprepare(copy.deepcopy(model)), "model.pt")
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"unprepare takes a model, an nn.Module, not {type(model).__name__}.")
    with outside_policy(), torch.no_grad():
        for module in model.modules():
            detach(module)
            narrowed = vars(module).pop(NARROWED, ())
            for name, weight in module.named_parameters(recurse=False):
                if name in narrowed:
                    widen(weight)
                drop_kept_copy(weight)
            if narrowed and isinstance(module, nn.RNNBase):
                module.flatten_parameters()
        for weight in model.parameters():
            drop_note(weight)
    return model


def float32_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return `model.state_dict()` with every half tensor in float32.

    The result loads into the model as it was before `prepare`.
    """
    state = model.state_dict(keep_vars=True)
    wide: dict[int, Tensor] = {}  # Tied weights stay one tensor.
    with outside_policy():
        for key, value in state.items():
            if isinstance(value, Tensor):
                if id(value) not in wide:
                    plain = value.detach()
                    wide[id(value)] = plain.float() if value.dtype in HALVES else plain
                state[key] = wide[id(value)]
    return state
