"""The error of a strict policy."""

from halfwise._compat import torch_modules
from halfwise._core import PrecisionError, type_name, user_line
from halfwise.ops import Op, float_tensors, widest
from halfwise.policy import Args, Kwargs
from halfwise.runtime._scope import Scope


def mixed_types(op: Op, args: Args, kwargs: Kwargs, scope: Scope) -> PrecisionError:
    """Return the error for a `follow` op that was given more than one float type."""
    labelled = [
        (f"{label}[{position}]" if isinstance(value, list | tuple) else label, tensor)
        for key, value in (*enumerate(args), *kwargs.items())
        for label in [f"argument {key!r}"]
        for position, tensor in enumerate(float_tensors([value]))
    ]
    # One example of each type is enough to find the culprit in a list of hundreds.
    examples = {tensor.dtype: (label, tensor) for label, tensor in reversed(labelled)}
    dtypes = sorted(examples, key=lambda dtype: (dtype == widest(examples), str(dtype)))
    running = torch_modules.running_modules()
    module = scope.located().path
    if running and not module:  # A prepared module's stand-in knows its path.
        module = getattr(vars(running[0]).get("forward"), "path", "") or type(running[0]).__name__
    name = {"setitem": "Tensor.__setitem__"}.get(op.name, f"torch.{op.name}")
    lines = [
        f"{name} got {' and '.join(map(type_name, dtypes))}, and the policy is strict.",
        f"  in {module}, at {user_line()}" if module else f"  at {user_line()}",
        *(
            f"  {label} is {type_name(dtype)}, shape {tuple(tensor.shape)}"
            for dtype in dtypes
            for label, tensor in [examples[dtype]]
        ),
        "Cast one of them (halfwise.Cast), or allow it with "
        f'Policy(ops={{"{op.name}": "follow"}}).',
    ]
    return PrecisionError("\n".join(lines))
