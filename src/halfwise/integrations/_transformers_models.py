"""Code in Transformers' models that keeps a fused kernel from running, and its stand-ins.

Importing this does not import Transformers.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfwise.ops import HALVES
from halfwise.policy import Policy, op_rules
from halfwise.runtime import ADAPTERS, Adapter, Handle

# Its cube is a float32 op, so the rest of it, and all that it saves, would be float32 too.
_TANH_GELU = "transformers.activations.NewGELUActivation"
_TANH_GELU_OPS = ("add", "gelu", "mul", "pow", "tanh")
# Its sigmoid would be float32, which a gate has no use for.
_QUICK_GELU = "transformers.activations.QuickGELUActivation"

_OWN_LOSS = "_loss_function"
_TRANSFORMERS_MODELS = "transformers.modeling_utils"
_TRANSFORMERS_LOSSES = "transformers.loss.loss_utils"
# Each copies the logits to float32, and then only flattens them for `F.cross_entropy`.
_LANGUAGE_LOSSES = ("ForCausalLMLoss", "ForMaskedLMLoss")


def _fused_forward(module: nn.Module, policy: Policy) -> Callable[..., Tensor] | None:
    """Return a function to run in place of the module's `forward`, if there is one."""
    kind = type(module)
    if f"{kind.__module__}.{kind.__qualname__}" == _QUICK_GELU:
        return None if policy.ops or policy.modules else _quick_gelu
    is_fusable = (
        f"{kind.__module__}.{kind.__qualname__}" == _TANH_GELU
        and policy.dtype != torch.float32
        and not any(op_rules(policy.ops, op) for op in _TANH_GELU_OPS)
    )
    return _tanh_gelu if is_fusable else None


def _tanh_gelu(input: Tensor) -> Tensor:
    return F.gelu(input, approximate="tanh")


def _quick_gelu(input: Tensor) -> Tensor:
    return input * (1.702 * input).sigmoid_()


def _fuse_loss(module: nn.Module) -> None:
    """Let a Transformers model's half logits reach cross-entropy, unless it has its own loss."""
    getter = getattr(getattr(type(module), "loss_function", None), "fget", None)
    is_stock = getattr(getter, "__module__", None) == _TRANSFORMERS_MODELS
    if is_stock and not hasattr(module, _OWN_LOSS) and _is_language_loss(_loss_of(module)):
        model: Any = module
        model.loss_function = LanguageLoss(module)


def _unfuse_loss(module: nn.Module) -> None:
    """Undo `_fuse_loss`."""
    if isinstance(vars(module).get(_OWN_LOSS), LanguageLoss):
        del vars(module)[_OWN_LOSS]


class LanguageLoss:
    """Runs Transformers' own loss, so that shifting and weighting stay theirs."""

    __module__ = "halfwise.pickled"

    def __init__(self, model: nn.Module) -> None:
        self._model = Handle(model, _OWN_LOSS)

    def __reduce__(self) -> tuple[Any, ...]:
        return LanguageLoss, (self._model.get(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = _loss_of(self._model.get())
        if _is_language_loss(loss):
            if args:
                args = (_kept_half(args[0]), *args[1:])
            elif "logits" in kwargs:
                kwargs["logits"] = _kept_half(kwargs["logits"])
        return loss(*args, **kwargs)


class _HalfLogits:
    """Logits that `.float()` leaves as they are."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def float(self) -> Tensor:
        return self.logits.contiguous()  # As a copy would be: the loss takes a view of it.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.logits, name)


def _kept_half(logits: Tensor) -> Tensor | _HalfLogits:
    # Outside a policy, nothing else would make the loss float32.
    is_under_policy = not logits.is_meta and torch.is_autocast_enabled(logits.device.type)
    return _HalfLogits(logits) if is_under_policy and logits.dtype in HALVES else logits


def _loss_of(model: nn.Module) -> Callable[..., Any]:
    """Return what the model's `loss_function` would be, without its log line about the default."""
    from transformers.loss.loss_utils import LOSS_MAPPING

    return LOSS_MAPPING.get(getattr(model, "loss_type", None), LOSS_MAPPING["ForCausalLM"])


def _is_language_loss(loss: Callable[..., Any]) -> bool:
    name = getattr(loss, "__name__", None)
    return name in _LANGUAGE_LOSSES and loss.__module__ == _TRANSFORMERS_LOSSES


ADAPTERS.append(Adapter(_fused_forward, _fuse_loss, _unfuse_loss))
