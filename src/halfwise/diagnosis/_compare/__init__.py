"""`hw.compare`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfwise._compat import torch_autograd
from halfwise._compat.torch_distributed import is_sharded
from halfwise._core import as_metric, progress_bar
from halfwise.diagnosis._compare._comparison import Comparison as Comparison, Row as Row
from halfwise.diagnosis._compare._contest import Contest
from halfwise.diagnosis._compare._settings import default_policies, named, settings_for
from halfwise.diagnosis._compare._steps import Workload
from halfwise.diagnosis._trial import trial
from halfwise.policy import PolicyLike


def compare(
    model: nn.Module,
    examples: Any,
    *,
    policies: Iterable[PolicyLike] | Mapping[str, PolicyLike] | PolicyLike | None = None,
    loss: Callable[..., Tensor] | None = None,
    targets: Iterable[Any] | None = None,
    metric: str | Callable[[Any, Any], Any] = "l2",
    progress: bool = True,
) -> Comparison:
    """Measure a model's error, speed and memory in float32, under autocast and under policies.

    Args:
        model: any eager module, prepared or not. It runs in the mode that it is in, and is left
            untouched, as are the random streams.
        examples: a list, each a tuple of arguments or a dict by name; or an `.npz` or
            `.safetensors` file.
        policies: those to try, as a list or a dict by name. By default, a few that suit the
            model and the hardware.
        loss: a function of the output, and of the example if it takes a second argument. With
            one, or if the model returns its loss, a step trains. Otherwise it is a forward pass.
        targets: one for each example, which `loss` gets as its second argument instead.
        metric: the outputs' error: `"l2"` (relative), `"kl"` (mean KL divergence, for logits),
            `"cosine"` (mean cosine distance), or a function of the result and the float32 result.
        progress: show progress on standard error, as a bar in a terminal.

    Returns:
        A `Comparison`, which prints as a table with a recommendation.

    Raises:
        PrecisionError: the output or a gradient is NaN even in float32.

    Example:
        >>> print(hw.compare(model, [(x,)], loss=F.cross_entropy, targets=[y]))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare takes an nn.Module, not {type(model).__name__}.")
    if any(map(is_sharded, model.parameters())):
        raise ValueError("The model is sharded. Compare it before fully_shard.")
    if torch_autograd.is_profiling():
        raise RuntimeError("compare cannot measure inside a profiler. Call it outside.")
    # A wrapper would wait for other ranks, and for gradients of the weights that are set aside.
    model = model.module if isinstance(model, DistributedDataParallel) else model
    measure = as_metric(metric)
    given = None if policies is None else named(policies)
    with (
        trial(model, examples, loss, targets, (given or {}).values()) as materials,
        progress_bar(progress) as show,
    ):
        show("running float32", 0)
        work = Workload(materials)
        chosen = default_policies(model, work.device, work.trains) if given is None else given
        contest = Contest(work, settings_for(chosen), measure, show)
        return contest.run(measure.name, given is None)
