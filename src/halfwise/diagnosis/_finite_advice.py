"""What to say about results that are finite but wrong."""

import torch

from halfwise._core import type_name
from halfwise.diagnosis._case import Advice, Case, in_float32
from halfwise.diagnosis._fixes import merged
from halfwise.diagnosis._wording import share

_USE_GRADIENT = """\
def backward(ctx, grad):
    return stored * grad  # Each result, and each term of one, must be in proportion to grad."""
_WITH_LOGITS = "# Or give logits to binary_cross_entropy_with_logits, logsigmoid or log_softmax."


def cancellation(case: Case) -> Advice:
    suspect, name = case.suspect, type_name(case.suspect.dtype)
    message = f"Nearly equal values are subtracted after {name} rounds them: {suspect.detail}."
    return in_float32(message + _how_far_off(case), case)


def saturation(case: Case) -> Advice:
    suspect, name = case.suspect, type_name(case.suspect.dtype)
    what = {
        "to 1": f"Values near 1 become 1 in {name}",
        "to 0": f"Small values become zero in {name}",
    }.get(suspect.variant, f"Values lose their distance from 0 or 1 in {name}")
    advice = in_float32(f"{what}, so {suspect.detail}.{_how_far_off(case)}", case)
    if suspect.site.op in ("sigmoid", "softmax"):
        return advice._replace(fix=f"{advice.fix}\n{_WITH_LOGITS}")
    return advice


def _how_far_off(case: Case) -> str:
    return f" As a whole, its result is up to {case.value:,.0%} off." if case.value < 1000 else ""


def choice(case: Case) -> Advice:
    suspect, name = case.suspect, type_name(case.suspect.dtype)
    message = f"The scores are too close for {name}: rounding changed {suspect.detail} choices."
    return in_float32(message, case)


def ignored_scale(case: Case) -> Advice:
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


def clipping(case: Case) -> Advice:
    message = (
        f"Gradients are clipped while they are still scaled by {case.suspect.scale:,.10g}, "
        f"which takes away {share(case.value)} of their size."
    )
    if case.suspect.variant != "hook":
        return Advice(message, case.setup.unscaling())
    policy = merged(case.suspect.dtype, [case.suspect.policy])
    note = "# Under halfwise's loss scale, hooks see true gradients.\n"
    return Advice(message, note + case.setup.training(policy), policy)
