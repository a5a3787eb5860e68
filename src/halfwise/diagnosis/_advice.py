"""What to say about each kind of damage, and the code that mends it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from halfwise._core import type_name
from halfwise.diagnosis import _findings as kinds
from halfwise.diagnosis._fixes import AMP, Setup, float32_at, merged
from halfwise.diagnosis._paths import relative_source
from halfwise.diagnosis._records import Suspect
from halfwise.diagnosis._sites import Site
from halfwise.diagnosis._wording import counted, share
from halfwise.policy import Policy

_UNCAST = "# Load the model in float32 and do not cast it, so that it keeps its values. Then:\n"
_OUT_OF_PLACE = "# An op in place keeps its target's type. Write x = x + y for x += y, and then:\n"
_USE_GRADIENT = """\
def backward(ctx, grad):
    return stored * grad  # Each result, and each term of one, must be in proportion to grad."""
_WITH_LOGITS = "# Or give logits to binary_cross_entropy_with_logits, logsigmoid or log_softmax."


class Advice(NamedTuple):
    message: str
    fix: str
    policy: Policy | None = None


class Case(NamedTuple):
    """All that is known of one finding."""

    suspect: Suspect
    value: float
    carriers: Collection[tuple[str, str]]  # the modules and ops that would overflow next
    layers: Mapping[str, float]
    scale: float | None  # that would save gradients from underflow
    roots: Collection[Site]
    also_in: Collection[str]
    setup: Setup


def advise(case: Case) -> Advice:
    advice = _ADVISERS.get(case.suspect.kind, _other)(case)
    if case.suspect.is_minor:
        rest = " Mixed precision keeps this op in float32; a model that is cast whole does not."
        return advice._replace(message=advice.message + rest)
    return advice


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def _overflow(case: Case) -> Advice:
    suspect, value, carriers = case.suspect, case.value, case.carriers
    name, limit = type_name(suspect.dtype), _number(torch.finfo(suspect.dtype).max)
    what = "A weight or buffer" if suspect.site.is_loading else "The result"
    what = "A gradient" if suspect.site.is_backward else what
    message = f"{what} reaches {_number(value)}, and {name} holds at most {limit}."
    if suspect.site.is_backward and len(carriers) > 1:
        message += f" Gradients overflow at {counted(len(carriers) - 1, 'more op')}."
    if suspect.variant == "inside":
        message = f"{what} is at most {_number(value)}, but the {name} kernel overflows inside."
    if suspect.variant == "unknown":
        message = f"{what} is not finite in {name}. This op cannot be run again for its true size."
    if suspect.variant == "variance":
        message = f"The running variance overflows {name}: a batch's is {_number(value)}."
    if suspect.variant == "weight":
        message = f"The weight {suspect.detail} holds infinities: {name} holds at most {limit}."
    if suspect.dtype.itemsize > 2:
        return Advice(message, "x = x.double()  # or rescale: half precision is not the cause")
    if suspect.site.phase == kinds.STEP or "clip_grad" in suspect.site.line:
        return _with_master_weights(message, case)
    if suspect.is_mask:
        message += " It looks like a mask, but its infinities change a result."
        return Advice(message, "mask = mask.clamp(min=torch.finfo(scores.dtype).min / 2)")
    advice = _in_float32(message, case)
    if carriers and advice.policy and not suspect.site.is_backward:
        rest = f" The fix also covers {len(carriers):,} more that would overflow next."
        return advice._replace(message=message + rest)
    if suspect.site.is_backward and advice.policy:
        note = "# If you scale the loss by hand, that scale may be too high: prepare finds one."
        return advice._replace(fix=f"{note}\n{advice.fix}")
    return advice


def _underflow(case: Case) -> Advice:
    suspect, zeros, layers, scale = case.suspect, case.value, case.layers, case.scale
    name = type_name(suspect.dtype)
    if suspect.variant == "gradients":
        count = counted(len(layers), "layer")
        lost = f"in the worst, {zeros:.0%} become zero" if zeros >= 0.005 else "they lose digits"
        message = f"Gradients are too small for {name} in {count}: {lost}."
        if scale is None:
            message += " No loss scale would save them and not overflow others."
            return Advice(
                message, case.setup.training(Policy(torch.bfloat16)), Policy(torch.bfloat16)
            )
        message += f" A loss scale of {scale:,.0f} would save them."
        fix = case.setup.training(policy := Policy(suspect.dtype), scale)
        if case.setup.framework == AMP:
            fix += f"\n# Or keep torch.amp, with torch.amp.GradScaler(init_scale={scale:.1f})."
        return Advice(message, fix, policy)
    lost = f"{zeros:.0%} become zero" if zeros >= 0.005 else "they lose digits"
    message = f"Values are too small for {name}: {lost}."
    if suspect.variant == "zero":
        message = (
            f"A small value becomes zero in {name}, so {suspect.detail} gives NaN or infinity."
        )
    if suspect.site.phase == kinds.STEP:
        return _with_master_weights(message, case)
    return _in_float32(message, case)


def _stall(case: Case) -> Advice:
    suspect = case.suspect
    name, site = type_name(suspect.dtype), suspect.site
    policy = Policy(suspect.dtype)
    if suspect.variant != "loop":
        message = f"The {name} kernel sums or rounds in half, and gives {suspect.detail}."
        note = "# Under a policy, ops sum in float32, in backward too.\n"
        return Advice(message, note + case.setup.forward(policy, False, True), policy)
    message = f"A running sum in {name} loses what is added to it. It holds {suspect.detail}."
    if site.op == "accumulate_grad":
        return _with_master_weights(message, case)
    if site.is_backward:  # A weight that is used many times.
        return Advice(message, _UNCAST + case.setup.training(policy), policy)
    return Advice(message, "total = total.float()  # before the loop; round it once, after")


def _rounding(case: Case) -> Advice:
    suspect, largest = case.suspect, case.value
    name, size = type_name(suspect.dtype), _number(largest)
    message = (
        f"Values near {size} differ by less than {name} shows: {suspect.detail} of that is lost."
    )
    if suspect.variant == "positions":
        message = f"Consecutive integers up to {size} merge in {name}: {suspect.detail} are left."
    if suspect.variant == "one":
        message = f"A value near 1 becomes 1 in {name}, so {suspect.detail} gives NaN or infinity."
    if suspect.variant.endswith("angles"):
        error = min(largest * torch.finfo(suspect.dtype).eps / 2, 3.14)
        message = (
            f"Values with only {name}'s digits become angles of up to {size} radians, "
            f"which may be off by {error:.2g}."
        )
    return _in_float32(message, case)


def _cancellation(case: Case) -> Advice:
    suspect, name = case.suspect, type_name(case.suspect.dtype)
    message = f"Nearly equal values are subtracted after {name} rounds them: {suspect.detail}."
    return _in_float32(message + _how_far_off(case), case)


def _saturation(case: Case) -> Advice:
    suspect, name = case.suspect, type_name(case.suspect.dtype)
    what = {
        "to 1": f"Values near 1 become 1 in {name}",
        "to 0": f"Small values become zero in {name}",
    }.get(suspect.variant, f"Values lose their distance from 0 or 1 in {name}")
    advice = _in_float32(f"{what}, so {suspect.detail}.{_how_far_off(case)}", case)
    if suspect.site.op in ("sigmoid", "softmax"):
        return advice._replace(fix=f"{advice.fix}\n{_WITH_LOGITS}")
    return advice


def _how_far_off(case: Case) -> str:
    return f" As a whole, its result is up to {case.value:,.0%} off." if case.value < 1000 else ""


def _choice(case: Case) -> Advice:
    suspect, name = case.suspect, type_name(case.suspect.dtype)
    message = f"The scores are too close for {name}: rounding changed {suspect.detail} choices."
    return _in_float32(message, case)


def _ignored_scale(case: Case) -> Advice:
    suspect, scale = case.suspect, f"{case.suspect.scale:,.10g}"
    message = (
        "This backward ignores the gradient it is given, and with that the loss scale. "
        f"Unscaling then divides its result by {scale}."
    )
    if suspect.variant:
        message = (
            "This backward's result is not in proportion to the gradient it is given. "
            f"Under a loss scale of {scale}, it is {case.value:,.0%} off."
        )
    policy = merged(torch.bfloat16, [suspect.policy])
    if suspect.variant:  # Its author may have meant it, as with a gradient's sign.
        note = "# Make this backward linear in its gradients, or use a type that needs no scale.\n"
        return Advice(message, note + case.setup.training(policy), policy)
    return Advice(message, _USE_GRADIENT)


def _clipping(case: Case) -> Advice:
    message = (
        f"Gradients are clipped while they are still scaled by {case.suspect.scale:,.10g}, "
        f"which takes away {share(case.value)} of their size."
    )
    if case.suspect.variant != "hook":
        return Advice(message, case.setup.unscaling())
    policy = merged(case.suspect.dtype, [case.suspect.policy])
    note = "# Under halfwise's loss scale, hooks see true gradients.\n"
    return Advice(message, note + case.setup.training(policy), policy)


def _update(case: Case) -> Advice:
    suspect, count = case.suspect, counted(len(case.layers), "layer")
    message = (
        f"Updates are too small to move {type_name(suspect.dtype)} weights in {count}: "
        f"up to {case.value:.0%} of an update is lost."
    )
    advice = _with_master_weights(message, case)
    if suspect.variant == "by hand":
        note = "# Keep a moving average of weights in float32. For training, use an optimizer:"
        return advice._replace(fix=f"{note}\n{advice.fix}")
    return advice


def _other(case: Case) -> Advice:
    suspect = case.suspect
    if suspect.kind == kinds.MISMATCH:
        message = f"The op raised on {suspect.detail}"
        if not suspect.site.is_backward:
            return Advice(message, case.setup.forward(merged(suspect.dtype, []), False, True))
        fix = (
            '@torch.amp.custom_fwd(device_type="{0}", cast_inputs=torch.float32)  # on forward\n'
            "def forward(ctx, *inputs): ...\n"
            '@torch.amp.custom_bwd(device_type="{0}")  # on backward\n'
            "def backward(ctx, *grads): ..."
        )
        return Advice(message, fix.format(suspect.variant))
    if suspect.variant == "weight":
        message = f"The weight {suspect.detail} was not finite before it was used here."
        return Advice(message, "model.load_state_dict(checkpoint)  # one from before it went bad")
    if suspect.kind == kinds.DATA:
        what = suspect.detail or "infinite values"
        message = f"The data is not finite, and precision is not the cause: it has {what}."
        return Advice(message, "x = torch.nan_to_num(x, 0.0, 0.0, 0.0)  # or drop such samples")
    if suspect.variant == "masked":
        message = "A row is masked whole, and gives NaN in any precision."
        return Advice(message, "scores = scores.clamp(min=torch.finfo(scores.dtype).min)")
    if suspect.site.op in ("nll_loss", "nll_loss2d", "cross_entropy") and not suspect.is_mask:
        message = "Every label is ignored, so the mean loss is 0/0 in any precision."
        return Advice(message, "keep = (labels != -100).any()  # and skip the batch if it is False")
    message = "Finite inputs give NaN or infinity, in a wider type too: as 0/0 or log(0) does."
    if suspect.dtype.itemsize == 2:
        message += (
            f" If they are a difference, it may have cancelled in {type_name(suspect.dtype)}."
        )
    return Advice(
        message, "x = x.float().clamp(min=1e-12)  # or whatever keeps x in the op's domain"
    )


def _with_master_weights(message: str, case: Case) -> Advice:
    dtype = case.suspect.dtype
    policy = merged(dtype, [case.suspect.policy, Policy(dtype, weights="master")])
    return Advice(message, case.setup.training(policy), policy)


def _in_float32(message: str, case: Case) -> Advice:
    suspect, site = case.suspect, case.suspect.site
    if site.is_written_cast and not (suspect.variant == "stored angles" and site.module):
        return Advice(message, "x = x.float()  # in place of the half type on this line")
    for root in case.roots:
        if root.is_written_cast:
            line = relative_source(root.source)
            return Advice(message, f"x = x.float()  # in place of the half type at {line}")
    # A choice needs only its scores in float32, and not the whole module that makes it.
    own = [site._replace(module=path) for path in (site.module, *case.also_in)]
    sites = [*case.roots] if suspect.kind == kinds.CHOICE else [*own, *case.roots]
    places = [(s.module, s.op) for s in sites if s.module or not s.is_loading]
    try:
        rules = float32_at(suspect.dtype, [*places, *sorted(case.carriers)], bool(case.also_in))
    except ValueError:  # No rule can name this op.
        return Advice(message, "x = x.float()  # before this line")
    policy = merged(suspect.dtype, [suspect.policy, rules])
    if site.is_backward:
        return Advice(message, case.setup.training(policy), policy)
    inside = [each.in_module for each in (site, *sites)]
    is_stored = site.is_loading or suspect.variant in ("stored angles", "weight", "variance")
    note = _UNCAST if is_stored else _OUT_OF_PLACE if suspect.is_in_place else ""
    return Advice(message, note + case.setup.forward(policy, any(inside), not all(inside)), policy)


_ADVISERS = {
    kinds.OVERFLOW: _overflow,
    kinds.UNDERFLOW: _underflow,
    kinds.STALL: _stall,
    kinds.ROUNDING: _rounding,
    kinds.CANCELLATION: _cancellation,
    kinds.SATURATION: _saturation,
    kinds.CHOICE: _choice,
    kinds.SCALE: _ignored_scale,
    kinds.CLIPPING: _clipping,
    kinds.UPDATE: _update,
}
