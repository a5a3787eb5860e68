"""What to say about each kind of damage, and the code that mends it."""

import torch

from halfwise._core import type_name
from halfwise.diagnosis import _findings as kinds, _finite_advice
from halfwise.diagnosis._case import UNCAST, Advice, Case, in_float32, with_master_weights
from halfwise.diagnosis._fixes import AMP, merged
from halfwise.diagnosis._wording import counted
from halfwise.policy import Policy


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
        return with_master_weights(message, case)
    if suspect.is_mask:
        message += " It looks like a mask, but its infinities change a result."
        return Advice(message, "mask = mask.clamp(min=torch.finfo(scores.dtype).min / 2)")
    advice = in_float32(message, case)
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
        return with_master_weights(message, case)
    return in_float32(message, case)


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
        return with_master_weights(message, case)
    if site.is_backward:  # A weight that is used many times.
        return Advice(message, UNCAST + case.setup.training(policy), policy)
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
    return in_float32(message, case)


def _update(case: Case) -> Advice:
    suspect, count = case.suspect, counted(len(case.layers), "layer")
    message = (
        f"Updates are too small to move {type_name(suspect.dtype)} weights in {count}: "
        f"up to {case.value:.0%} of an update is lost."
    )
    advice = with_master_weights(message, case)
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


_ADVISERS = {
    kinds.OVERFLOW: _overflow,
    kinds.UNDERFLOW: _underflow,
    kinds.STALL: _stall,
    kinds.ROUNDING: _rounding,
    kinds.CANCELLATION: _finite_advice.cancellation,
    kinds.SATURATION: _finite_advice.saturation,
    kinds.CHOICE: _finite_advice.choice,
    kinds.SCALE: _finite_advice.ignored_scale,
    kinds.CLIPPING: _finite_advice.clipping,
    kinds.UPDATE: _update,
}
