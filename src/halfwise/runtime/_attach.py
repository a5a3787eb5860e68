"""Making a model carry a policy, and taking it off again."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from halfwise._compat import torch_modules
from halfwise._core import warn
from halfwise.policy import Policy
from halfwise.runtime._adapters import adapt, unadapt
from halfwise.runtime._forward import Forward, HookedCall, ModelRules, forward_of, stand_ins
from halfwise.runtime._generate import unwrap_generate, wrap_generate
from halfwise.runtime._output_layers import output_layers, output_paths
from halfwise.runtime._peft import output_path
from halfwise.runtime._scope import HALF_OUTPUT_LAYER, OUTPUT_LAYER, OUTPUT_RULES, unmatched

# A module's attribute that names its bfloat16 weights. Unlike a weight's note, it is copied.
NARROWED = "_halfwise_narrowed"


def attach(
    model: nn.Module, policy: Policy, rules: ModelRules | None = None
) -> dict[nn.Module, str | None]:
    """Make `model` and each module in it run under `policy`. Return each module's rule.

    `rules` stands in for the policy's own matching, for a caller that tries many variants of it.
    """
    earlier = forward_of(model)
    is_again = earlier is not None and not earlier.path and earlier.rules.policy == policy
    rules = rules or (earlier.rules if earlier and is_again else ModelRules(policy))
    paths: dict[nn.Module, list[str]] = {}
    for path, module in _modules(model, is_again):
        paths.setdefault(module, []).append(path)
    # Wrapping a model lengthens its paths. Patterns that matched before it was wrapped still do.
    had_patterns = {
        module: None if forward.rule in OUTPUT_RULES else forward.rule
        for module in (paths if policy.modules else ())
        if (forward := forward_of(module)) and forward.rules.policy.modules == policy.modules
    }
    if not had_patterns:
        for complaint in unmatched(policy, (p for ps in paths.values() for p in ps)):
            warn(complaint)
    # A strict program may rely on the type of the results, so only it can ask for wide ones.
    is_wide = policy.outputs != "half" and not (policy.outputs == "auto" and policy.strict)
    last = output_layers(model) if is_wide and policy.dtype != torch.float32 else set()
    last_paths = {output_path(path) for module in last for path in paths.get(module, ())}
    kept_half = output_paths(model) if policy.products != "half" and not is_wide else ()
    chosen = {}
    for module, names in paths.items():
        found = [*map(rules.for_module, names)]
        rule = "float32" if "float32" in found else found[0] or had_patterns.get(module)
        chosen[module] = rule
        rule = rule or (OUTPUT_LAYER if output_path(names[0]) in last_paths else None)
        rule = rule or (HALF_OUTPUT_LAYER if names[0] in kept_half else None)
        if not isinstance(module, torch.jit.ScriptModule):
            vars(module)[Forward.attribute] = Forward(module, rules, names[0], rule)
            adapt(module)
            wrap_generate(module)
            if torch_modules.has_forward_pre_hooks(module):
                vars(module)[HookedCall.attribute] = HookedCall(module, rules, names[0], rule)
    rules.checked_at = rules.tree = None
    return chosen


def detach(module: nn.Module) -> None:
    """Take the stand-ins off one module, and put back what they replaced."""
    for name, stand_in in stand_ins(module).items():
        del vars(module)[name]
        if stand_in.custom:
            vars(module)[name] = stand_in.custom
        elif name != stand_in.attribute:  # Another library has wrapped it, and calls this name.
            vars(module)[name] = getattr(type(module), stand_in.attribute).__get__(module)
    unadapt(module)
    unwrap_generate(module)


@contextlib.contextmanager
def detached(model: nn.Module) -> Iterator[None]:
    """Make a model run as if it had never been prepared, for as long as this lasts."""
    found = {module: own for module in model.modules() if (own := stand_ins(module))}
    narrowed = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if name in vars(module).get(NARROWED, ())
    ]
    # Optimizers hold the weights themselves, so float32 copies stand in for them.
    wide = {w: nn.Parameter(w.detach().float(), w.requires_grad) for _, _, w in narrowed}
    try:
        for module in found:
            detach(module)
        for module, name, weight in narrowed:
            setattr(module, name, wide[weight])
        yield
    finally:
        for module, name, weight in narrowed:
            setattr(module, name, weight)
        for module, own in found.items():
            vars(module).update(own)
            adapt(module)
            wrap_generate(module)


@contextlib.contextmanager
def dropping_logits(model: nn.Module, drops: bool) -> Iterator[None]:
    """Say whether a prepared language model returns its loss alone, for as long as this lasts."""
    every = {s.rules: s.rules.drops_logits for s in stand_ins(model).values()}
    try:
        for rules in every:
            rules.drops_logits = drops
        yield
    finally:
        for rules, before in every.items():
            rules.drops_logits = before


def _modules(model: nn.Module, spares_parts: bool) -> Iterator[tuple[str, nn.Module]]:
    """Yield every path to every module, perhaps passing over parts that have their own policy."""
    skipped = None
    for name, module in model.named_modules(remove_duplicate=False):
        if skipped and name.startswith(skipped):
            continue
        forward = forward_of(module)
        if spares_parts and module is not model and forward and not forward.path:
            skipped = f"{name}."
        else:
            yield name, module
