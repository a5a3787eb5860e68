"""`hw.tune`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat.torch_precision import true_float32
from halfwise._core import Progress, as_metric, checked_number, type_name, warn
from halfwise.diagnosis._trial import trial
from halfwise.diagnosis._tune._eight_bits import with_eight_bits
from halfwise.diagnosis._tune._layout import Layout
from halfwise.diagnosis._tune._runs import Runs
from halfwise.diagnosis._tune._tuner import Tuner
from halfwise.ops import warn_if_emulated
from halfwise.policy import Policy, PolicyLike, as_policy


def tune(
    model: nn.Module,
    examples: Any,
    *,
    policy: PolicyLike = "float16",
    tolerance: float = 1e-2,
    metric: str | Callable[[Any, Any], Any] = "l2",
    loss: Callable[..., Tensor] | None = None,
    loss_fn: Callable[..., Tensor] | None = None,
    targets: Iterable[Any] | None = None,
    headroom: float = 8.0,
    progress: bool = True,
) -> Policy:
    """Return `policy` with the least float32 added that keeps the model within a tolerance.

    Args:
        model: any eager module. It runs in the mode that it is in, without dropout, and is left
            untouched, as are the random streams.
        examples: a list, each a tuple of arguments or a dict by name; or an `.npz` or
            `.safetensors` file.
        policy: where to start. Its fields and rules are kept, and a module that it names as
            `"half"` stays half. With 8-bit `products`, the layers that cannot take them are
            named as `"half"`.
        tolerance: the most error, by the metric, that the model may have on any example.
        metric: `"l2"` (the worst output's relative error), `"kl"` (mean KL divergence, for logits),
            `"cosine"` (mean cosine distance), or a function of the result and the float32 result.
        loss: a function of the output, and of the example if it takes a second argument. With
            one, each parameter's gradient is held to the tolerance too, in relative L2: for `"kl"`
            and `"cosine"`, to its square root. What the loss uses is left untouched.
        loss_fn: another name for `loss`.
        targets: one for each example, which `loss` gets as its second argument instead.
        headroom: how many times larger than on the examples a value may get without overflow.
        progress: show the steps of a search that takes over 3 seconds, on standard error.

    Raises:
        PrecisionError: the tolerance cannot be met.

    Example:
        >>> model = hw.prepare(model, policy=hw.tune(model, [(x,)], tolerance=5e-3))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"tune takes an nn.Module, not {type(model).__name__}.")
    if loss is not None and loss_fn is not None:
        raise TypeError("loss and loss_fn are the same argument. Give one.")
    given = as_policy(policy)
    checked_number("tolerance", tolerance, "finite and above 0", lambda x: 0 < x < math.inf)
    checked_number("headroom", headroom, "finite and at least 1", lambda x: 1 <= x < math.inf)
    function, measure = loss_fn if loss is None else loss, as_metric(metric)
    has_none = False
    if given.products != "half" and (weight := next(model.parameters(), None)) is not None:
        warn_if_emulated(given.products, weight.device)  # The trials would swallow this warning.
    with trial(model, examples, function, targets, [given]) as (stand_ins, inputs, objective):
        if given.dtype == torch.float32:
            return given
        with Progress(progress) as show, true_float32():
            runs = Runs(stand_ins, inputs, objective, measure, tolerance, show)
            half = given.replace(products="half")
            layout = Layout(model, half, runs.traces.values(), stand_ins.prepared_parts)
            tuned, is_useful = Tuner(runs, layout, half, tolerance).run(headroom)
            if given.products != "half":
                tuned, has_none = with_eight_bits(runs, model, tuned, given.products, tolerance)
    if not is_useful:
        warn(
            f"The tuned policy leaves no product in {type_name(given.dtype)}, so it gains no "
            "speed. Raise the tolerance, or try the other half type."
        )
    elif has_none:
        warn(
            f"No layer can take {given.products} products within a tolerance of {tolerance:g}, so "
            "the tuned policy gives them to none. Raise the tolerance to gain from them."
        )
    return given if tuned == given else tuned
