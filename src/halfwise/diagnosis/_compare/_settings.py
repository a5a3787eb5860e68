"""The settings that are compared, and their names."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from halfwise._core import has_arithmetic, printable, type_name
from halfwise.diagnosis._wording import counted
from halfwise.ops import HALVES, suits_eight_bits
from halfwise.policy import EIGHT_BITS, Policy, as_policy
from halfwise.runtime import forward_of


class Setting(NamedTuple):
    """A way to run the model. Without a policy it is stock PyTorch: float32, or autocast."""

    name: str
    dtype: torch.dtype
    policy: Policy | None = None


FLOAT32 = Setting("float32", torch.float32)


def settings_for(policies: Mapping[str, Policy]) -> list[Setting]:
    """Return float32, and then for each type, autocast and the policies of that type."""
    found = [FLOAT32]
    for name, policy in policies.items():
        stock = Setting(f"autocast {type_name(policy.dtype)}", policy.dtype)
        if policy.dtype in HALVES and stock not in found:
            found.append(stock)
        found.append(Setting(name, policy.dtype, policy))
    return found


def default_policies(model: nn.Module, device: torch.device, trains: bool) -> dict[str, Policy]:
    """Return the policies worth trying: no type that the device emulates, if it has the other."""
    types = [t for t in (torch.bfloat16, torch.float16) if has_arithmetic(device, t)]
    first, *others = map(Policy, types or [torch.bfloat16])
    policies = [first, first.replace(outputs="float32"), first.replace(weights="master")]
    if trains and first.dtype == torch.bfloat16:
        policies.append(first.replace(weights="stochastic"))
    if any(suits_eight_bits(weight) for weight in model.parameters()):
        names = [name for name, dtype in EIGHT_BITS.items() if has_arithmetic(device, dtype)]
        others += [first.replace(products=name) for name in names]
    own = [forward.rules.policy] if (forward := forward_of(model)) else []
    return named([*policies, *others, *own])


def named(policies: Any) -> dict[str, Policy]:
    """Read `compare`'s argument."""
    if isinstance(policies, Mapping):
        return {printable(name): as_policy(policy) for name, policy in policies.items()}
    if isinstance(policies, str) or not isinstance(policies, Iterable):
        policies = [policies]
    found: dict[str, Policy] = {}
    for place, policy in enumerate(dict.fromkeys(map(as_policy, policies)), 1):
        name = _name(policy)
        found[f"{name} #{place}" if name in found else name] = policy
    return found


def _name(policy: Policy) -> str:
    parts = [f"halfwise {type_name(policy.dtype)}"]
    if policy.weights != "float32":
        parts.append(policy.weights)
    if policy.outputs == "loss":
        parts.append("no logits")
    elif policy.outputs != "auto":
        parts.append(f"{'wide' if policy.outputs == 'float32' else policy.outputs} outputs")
    if policy.products != "half":
        parts.append(f"{policy.products} products")
    if policy.accumulate != "float32":
        parts.append(f"{policy.accumulate} sums")
    if rules := len(policy.ops) + len(policy.modules):
        parts.append(counted(rules, "rule"))
    return ", ".join([*parts, *["strict"] * policy.strict])
