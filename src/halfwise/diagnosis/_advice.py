"""What to say about each kind of damage, and the code that mends it."""

import glob
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from halfwise._core import type_name
from halfwise.diagnosis import _findings as kinds
from halfwise.diagnosis._records import Suspect
from halfwise.diagnosis._wording import counted
from halfwise.policy import Policy

# The ops that a policy knows, for the kernels that they run.
_CALLERS = {
    "mm": ("matmul", "mm", "linear"),
    "addmm": ("addmm", "linear"),
    "bmm": ("matmul", "bmm", "einsum"),
    "convolution": ("conv*",),
    "to": ("matmul", "mm", "bmm", "linear", "conv*"),
}
_WIDTH = 88
_TRAIN = "model, optimizer = hw.prepare(model, optimizer, {})"
_UNDER = "with hw.autocast(policy):\n    ..."
_UNCAST = "# Load the model in float32 and do not cast it, so that it keeps its values. Then:\n"
_OUT_OF_PLACE = "# An op in place keeps its target's type. Write x = x + y for x += y, and then:\n"
_BACKWARD = "optimizer.backward(loss)  # in place of loss.backward()"


class Advice(NamedTuple):
    message: str
    fix: str
    policy: Policy | None = None


def advise(
    suspect: Suspect,
    value: float | None,
    carriers: Collection[tuple[str, str]],
    layers: Mapping[str, float],
    scale: float | None,
) -> Advice:
    if suspect.kind == kinds.OVERFLOW:
        advice = _overflow(suspect, value or 0.0, carriers)
    elif suspect.kind == kinds.UNDERFLOW:
        advice = _underflow(suspect, value or 0.0, layers, scale)
    elif suspect.kind == kinds.STALL:
        advice = _stall(suspect)
    elif suspect.kind == kinds.ROUNDING:
        advice = _rounding(suspect, value or 0.0)
    elif suspect.kind == kinds.UPDATE:
        advice = _update(suspect, value or 0.0, layers)
    else:
        advice = _other(suspect)
    if suspect.is_minor:
        rest = " Mixed precision keeps this op in float32; a model that is cast whole does not."
        return advice._replace(message=advice.message + rest)
    return advice


def merged(dtype: torch.dtype, policies: Iterable[Policy | None]) -> Policy:
    """Return one policy with the rules of all. It is not strict, since fixes mix types."""
    result = Policy(dtype)
    for policy in filter(None, policies):
        is_kept = policy.weights == "float32" or (policy.weights, dtype) == (
            "stochastic",
            torch.float16,
        )
        result = result.replace(
            ops={**result.ops, **policy.ops},
            modules={**result.modules, **policy.modules},
            weights=result.weights if is_kept else policy.weights,
            accumulate="float64" if policy.accumulate == "float64" else result.accumulate,
        )
    return result


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def _overflow(suspect: Suspect, value: float, carriers: Collection[tuple[str, str]]) -> Advice:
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
        return _with_master_weights(message, suspect)
    if suspect.is_mask:
        message += " It looks like a mask, but its infinities change a result."
        return Advice(message, "mask = mask.clamp(min=torch.finfo(scores.dtype).min / 2)")
    advice = _in_float32(message, suspect, carriers)
    if carriers and advice.policy and not suspect.site.is_backward:
        rest = f" The fix also covers {len(carriers):,} more that would overflow next."
        return advice._replace(message=message + rest)
    if suspect.site.is_backward and advice.policy:
        note = "# If you scale the loss by hand, that scale may be too high: prepare finds one."
        return advice._replace(fix=f"{note}\n{advice.fix}")
    return advice


def _underflow(
    suspect: Suspect, share: float, layers: Mapping[str, float], scale: float | None
) -> Advice:
    name = type_name(suspect.dtype)
    if suspect.variant == "gradients":
        count = counted(len(layers), "layer")
        lost = f"in the worst, {share:.0%} become zero" if share >= 0.005 else "they lose digits"
        message = f"Gradients are too small for {name} in {count}: {lost}."
        if scale is None:
            message += " No loss scale would save them and not overflow others."
            fix = _TRAIN.format('policy="bfloat16"')
            return Advice(message, f"{fix}\n{_BACKWARD}", Policy(torch.bfloat16))
        message += f" A loss scale of {scale:,.0f} would save them."
        settings = f'policy="{name}", loss_scale={scale:.0f}'
        return Advice(message, f"{_TRAIN.format(settings)}\n{_BACKWARD}", Policy(suspect.dtype))
    lost = f"{share:.0%} become zero" if share >= 0.005 else "they lose digits"
    message = f"Values are too small for {name}: {lost}."
    if suspect.variant == "zero":
        message = (
            f"A small value becomes zero in {name}, so {suspect.detail} gives NaN or infinity."
        )
    if suspect.site.phase == kinds.STEP:
        return _with_master_weights(message, suspect)
    return _in_float32(message, suspect)


def _stall(suspect: Suspect) -> Advice:
    name, site = type_name(suspect.dtype), suspect.site
    policy = Policy(suspect.dtype)
    if suspect.variant != "loop":
        message = f"The {name} kernel sums or rounds in half, and gives {suspect.detail}."
        fix = f'with hw.autocast("{name}"):  # Its ops sum in float32, in backward too.\n    ...'
        return Advice(message, fix, policy)
    message = f"A running sum in {name} loses what is added to it. It holds {suspect.detail}."
    if site.op == "accumulate_grad":
        return _with_master_weights(message, suspect)
    if site.is_backward:  # A weight that is used many times.
        fix = _TRAIN.format(f'policy="{name}"')
        return Advice(message, f"{_UNCAST}{fix}\n{_BACKWARD}", policy)
    return Advice(message, "total = total.float()  # before the loop; round it once, after")


def _rounding(suspect: Suspect, largest: float) -> Advice:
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
    return _in_float32(message, suspect)


def _update(suspect: Suspect, share: float, layers: Mapping[str, float]) -> Advice:
    count = counted(len(layers), "layer")
    message = (
        f"Updates are too small to move {type_name(suspect.dtype)} weights in {count}: "
        f"up to {share:.0%} of an update is lost."
    )
    advice = _with_master_weights(message, suspect)
    if suspect.variant == "by hand":
        note = "# Keep a moving average of weights in float32. For training, use an optimizer:"
        return advice._replace(fix=f"{note}\n{advice.fix}")
    return advice


def _other(suspect: Suspect) -> Advice:
    if suspect.kind == kinds.MISMATCH:
        message = f"The op raised on {suspect.detail}"
        if not suspect.site.is_backward:
            return Advice(message, f'with hw.autocast("{type_name(suspect.dtype)}"):\n    ...')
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


def _with_master_weights(message: str, suspect: Suspect) -> Advice:
    policy = merged(suspect.dtype, [suspect.policy, Policy(suspect.dtype, weights="master")])
    return Advice(message, _pasted(policy, _TRAIN.format("policy=policy"), _BACKWARD), policy)


def _in_float32(
    message: str, suspect: Suspect, carriers: Collection[tuple[str, str]] = ()
) -> Advice:
    site = suspect.site
    if site.is_written_cast and not (suspect.variant == "stored angles" and site.module):
        return Advice(message, "x = x.float()  # in place of the half type on this line")
    places = dict.fromkeys([(site.module, site.op), *sorted(carriers)])
    modules = {glob.escape(path): "float32" for path, _ in places if path}
    ops = [op for path, op in places if not path and not (site.is_loading and op == site.op)]
    names = [name for op in ops for name in _CALLERS.get(op, (op,))]
    try:
        rules = Policy(suspect.dtype, modules=modules, ops=dict.fromkeys(names, "float32"))
    except ValueError:  # No rule can name this op.
        return Advice(message, "x = x.float()  # before this line")
    policy = merged(suspect.dtype, [suspect.policy, rules])
    if site.is_backward:
        return Advice(message, _pasted(policy, _TRAIN.format("policy=policy"), _BACKWARD), policy)
    uses = "model = hw.prepare(model, policy=policy)" if site.in_module else _UNDER
    is_stored = site.is_loading or suspect.variant in ("stored angles", "weight", "variance")
    note = _UNCAST if is_stored else _OUT_OF_PLACE if suspect.is_in_place else ""
    return Advice(message, note + _pasted(policy, uses), policy)


def _pasted(policy: Policy, *lines: str) -> str:
    """Return code that makes the policy, with a line for each module if it is long."""
    code = f"policy = hw.{policy!r}"
    if len(code) > _WIDTH and policy.modules:
        rules = "".join(f"    {path!r}: {rule!r},\n" for path, rule in policy.modules.items())
        code = f"policy = hw.{repr(policy.replace(modules={}))[:-1]}, modules={{\n{rules}}})"
    return "\n".join([code, *lines])
