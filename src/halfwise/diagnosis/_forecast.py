"""What the results of a float32 run would be in a half type."""

import torch
from torch import Tensor

from halfwise.diagnosis import _causes, _measure
from halfwise.diagnosis._causes import Outcome
from halfwise.diagnosis._findings import FORWARD
from halfwise.diagnosis._ops import OpCall
from halfwise.diagnosis._records import Records, Suspect
from halfwise.diagnosis._rerun import rerun
from halfwise.diagnosis._sites import Site
from halfwise.policy import Trait, default_entry

# Values beyond this come from `finfo(x.dtype).min`, which fits whatever type the run has.
_EXTREME = 1e38


def stays_wide(records: Records, call: OpCall, site: Site, tensor: Tensor) -> bool:
    """Tell whether mixed precision would keep this result in float32."""
    given = (records.find(t) for t in call.inputs if t.dim())
    is_wide = call.op.is_wide or default_entry(site.op).rule == "float32"
    if not site.is_backward and not call.op.is_product:
        is_wide = is_wide or any(record.is_wide for record in given if record)
    if is_wide or records.find(tensor):
        records.of(tensor).is_wide = is_wide
    return is_wide


def values(
    half: torch.dtype,
    call: OpCall,
    site: Site,
    index: int,
    true: Tensor,
    other: Tensor | None,
    as_is: bool,
) -> Tensor:
    """Return the values that a result would have in the target type."""
    if other is None and not call.targets:
        limit = torch.finfo(half).max
        is_over = call.op.is_product and any(
            limit < _measure.finite_peak(t) < _EXTREME for t in call.inputs
        )
        if call.op.name in Trait.SCATTERS:
            other = (rerun(call, half) or [None])[0]
        elif is_over and "attention" not in call.op.name:
            again = rerun(call, torch.float32, lambda tensor: tensor.to(half))
            other = again[index] if again else None
    low = true if other is None else other
    is_scale = site.is_backward and not true.dim()  # A loss and its scale stay in float32.
    return low if as_is or is_scale else _rounded(low, half)


def merged_positions(outcome: Outcome) -> list[Suspect]:
    """Forecast the positions that a product would round."""
    call, site, half = outcome.call, outcome.site, outcome.dtype
    small = [t for t in call.inputs if t.numel() <= 1 << 20] if call.op.is_product else []
    return [
        suspect
        for tensor in (small if site.phase == FORWARD else ())
        for suspect in _causes.positions(tensor.to(half), tensor, site, half, _measure.peak(tensor))
    ]


def _rounded(values: Tensor, half: torch.dtype) -> Tensor:
    rounded = values.to(half).float()
    if _measure.peak(values) < _EXTREME:
        return rounded
    return rounded.where(values.abs() < _EXTREME, values)
