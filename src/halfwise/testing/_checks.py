"""The three public checks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise._compat.torch_precision import true_float32
from halfwise._core import type_name
from halfwise.ops import HALVES
from halfwise.policy import choose_dtype
from halfwise.testing._differences import check_formula
from halfwise.testing._findings import Finding, report
from halfwise.testing._precision import Comparison, scale_for
from halfwise.testing._runs import Result, Runner
from halfwise.testing._subject import BackwardError, Function, Gradient
from halfwise.testing._tensors import finite, norm

_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# How far autograd may be from finite differences, both in float64, by the narrowest type in use.
_FORMULA = {torch.bfloat16: 1e-3, torch.float16: 1e-3, torch.float32: 1e-4, torch.float64: 1e-5}


def check_backward(
    fn: Callable[..., Any], inputs: Sequence[Any], *, roundings: float | None = None, seed: int = 0
) -> None:
    """Check the gradient of `fn(*inputs)`, in the types that it runs in.

    Autograd in float64 must agree with finite differences, and the real gradient with that.
    Nothing that is passed in is changed.

    Args:
        fn: a function, or a module, whose trainable parameters are checked too.
        inputs: its arguments. Those that require grad are checked; if none does, all float ones.
        roundings: the relative error that always passes, in roundings of the narrowest type used.
            The default is 4 for bfloat16 and 8 for float16.
        seed: of the directions, and of the random numbers that `fn` draws.

    Raises:
        AssertionError: a gradient is wrong, or `fn` is not differentiable at `inputs`.

    Example:
        >>> check_backward(torch.tanh, (torch.randn(64, dtype=torch.bfloat16),))
    """
    with _checking(roundings):
        runner = Runner(Function(fn, inputs), seed)
        _check(runner, _start(runner), roundings, "gradient", "differentiable")


def check_double_backward(
    fn: Callable[..., Any], inputs: Sequence[Any], *, roundings: float | None = None, seed: int = 0
) -> None:
    """Check the gradient of `fn(*inputs)`, and then that gradient's own derivative.

    The second is taken with respect to the inputs, the parameters and the incoming gradients. One
    that is missing counts as wrong. The arguments are those of `check_backward`.

    Example:
        >>> check_double_backward(nn.GELU(), (torch.randn(64, dtype=torch.float16),))
    """
    with _checking(roundings):
        function = Function(fn, inputs)
        runner = Runner(function, seed, create_graph=True)
        outputs = _start(runner)
        exact, dtype = _check(runner, outputs, roundings, "gradient", "differentiable")
        written = runner.as_written(function.values, scale=None).outputs
        scale = 1.0
        if dtype == torch.float16 and exact.gradients:
            scale = min(map(scale_for, exact.gradients.values()))
            scale = min(scale, 2.0**7)  # Leave the second backward pass room.
        incoming = {
            name: (runner.directions.incoming(output) * scale).to(written[name])
            for name, output in outputs.items()
        }
        second = Runner(Gradient(function, incoming), seed)
        second.is_random, second.directions = runner.is_random, runner.directions
        grads = second.in_float64(second.subject.values, scale=None).outputs
        with _reported("The second derivative is missing: differentiating backward"):
            _check(second, grads, roundings, "second derivative", "twice differentiable")


def check_consistency(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    dtypes: Sequence[torch.dtype | str] | None = None,
    devices: Sequence[torch.device | str] | None = None,
    roundings: float | None = None,
    seed: int = 0,
) -> None:
    """Check that outputs and gradients, in each dtype and on each device, match float64's.

    Float inputs, parameters and buffers are cast. The float64 run gets the same rounded values, so
    only the function's own error is measured. The other arguments are those of `check_backward`.

    Args:
        dtypes: by default float64, float32, float16 and bfloat16.
        devices: by default the CPU, the current GPU if there is one, and that of the inputs.

    Example:
        >>> check_consistency(hw.functional.softmax, (torch.randn(8, 100),))
    """
    with _checking(roundings):
        function = Function(fn, inputs)
        types = [choose_dtype(d, also=("float64",)) for d in _listed("dtypes", dtypes, _DTYPES)]
        own = [value.device for value in function.values]
        usual = ["cpu", *(["cuda"] if torch.cuda.is_available() else []), *own]
        places = _listed("devices", devices, usual)
        places = list(dict.fromkeys(torch.empty(0, device=place).device for place in places))
        runner = Runner(function, seed)
        runner.choose_groups(_start(runner, needs_gradient=False), positive=True)
        findings = []
        for dtype in types:
            for place in places:
                values = _converted(function.values, dtype, place)
                where = f"{type_name(dtype)} on {place}"
                try:
                    comparison = Comparison(runner, values, None, roundings, place)
                except Exception as error:
                    # Tensors that it closes over cannot be converted, and may not mix with others.
                    is_as_given = all(a is b for a, b in zip(values, function.values, strict=True))
                    is_asked = dtypes is not None or devices is not None
                    if is_as_given or is_asked or not function.surroundings.has_tensors:
                        findings.append(Finding(f"{where}: raised {type(error).__name__}: {error}"))
                    continue
                found = [*comparison.outputs(), *comparison.gradients()]
                findings += [Finding(f"{where}: {finding.text}") for finding in found]
        report(findings, "The results differ from float64's by more than rounding.")


def _check(
    runner: Runner, outputs: dict[str, Tensor], roundings: float | None, what: str, needs: str
) -> tuple[Result, torch.dtype]:
    """Check one order of derivative. Return its float64 run, and the narrowest type in use."""
    values = runner.subject.values
    headlines = f"The {what} is wrong.", f"The function is not {needs} at these inputs."
    runner.choose_groups(outputs)
    exact = runner.in_float64(values)
    undefined = [name for name in outputs if exact.outputs[name].isnan().any()]
    report([Finding(f"Even in float64, {name} holds NaN.", True) for name in undefined], *headlines)
    comparison = Comparison(runner, values, exact, roundings)
    report(check_formula(runner, exact, _FORMULA[comparison.dtype]), *headlines)
    headline = f"The {what} is right in float64, but wrong in {type_name(comparison.dtype)}."
    report(comparison.gradients(), headline)
    return exact, comparison.dtype


def _start(runner: Runner, needs_gradient: bool = True) -> dict[str, Tensor]:
    """Make sure that the function can be checked, and return its outputs, in float64."""
    function = runner.subject
    assert isinstance(function, Function)
    try:
        wide = runner.survey()
    except Exception:
        _drop_constants(runner, function)
        runner.as_written(function.values, scale=None)  # An error here is simply the function's.
        try:
            wide = runner.survey()
        except Exception as error:
            raise ValueError(
                f"The check needs fn to run in float64 too, but there it raised {error!r}. "
                "Give it a float64 path, such as the same formula in PyTorch ops."
            ) from error
    _drop_labels(runner, function)
    first, again = (runner.as_written(function.values, scale=None) for _ in range(2))
    shapes = [{name: t.shape for name, t in run.outputs.items()} for run in (first, wide)]
    if shapes[0] != shapes[1]:
        raise AssertionError(f"The outputs are {shapes[0]}, but in float64 they are {shapes[1]}.")
    for name, output in first.outputs.items():
        one, other = finite(output.double()), finite(again.outputs[name].double())
        # A GPU's atomic sums differ a little between runs.
        if one.shape != other.shape or norm(one - other) > 0.05 * norm(one):
            raise ValueError(
                f"fn gave another {name} for the same inputs and seed. Take its randomness from "
                "torch, and keep its state in a module's buffers."
            )
    if not first.outputs or (needs_gradient and not function.checked):
        raise ValueError(
            "There is nothing to check: fn must return a float tensor, and have a float input or "
            "a trainable parameter."
        )
    # Beside others, an output that is detached is a statistic. Alone, it has lost its gradient.
    return {name: wide.outputs[name] for name in first.differentiable or first.outputs}


def _drop_constants(runner: Runner, function: Function) -> None:
    """Stop checking the inputs that may not require grad, such as a loss's class weights."""
    asked = [i for i in function.checked if i not in function.assumed]
    allowed = []
    for position in function.assumed:
        function.checked = [*asked, position]
        with contextlib.suppress(Exception):
            runner.as_written(function.values, scale=None)
            allowed.append(position)
    function.checked = sorted([*asked, *allowed])


def _drop_labels(runner: Runner, function: Function) -> None:
    """Stop checking whole numbers that autograd never sees: labels or indices, held as floats."""
    labels = [
        position
        for position in runner.unreached.intersection(function.assumed)
        if not finite(function.values[position].frac()).any()
    ]
    function.checked = [i for i in function.checked if i not in labels] or function.checked


def _converted(values: list[Tensor], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Cast and move. In a half type, float32 tensors that stood beside half ones stay float32."""
    keeps_float32 = dtype in HALVES and any(value.dtype in HALVES for value in values)

    def type_of(value: Tensor) -> torch.dtype:
        stays = not value.is_floating_point() or (keeps_float32 and value.dtype == torch.float32)
        return value.dtype if stays else dtype

    return [value.to(device, type_of(value)) for value in values]


def _listed(name: str, given: Any, default: Sequence[Any]) -> list[Any]:
    if isinstance(given, str | torch.dtype | torch.device):
        return [given]
    if items := list(default if given is None else given):
        return items
    raise ValueError(f"{name} is empty. Name at least one, or leave it out.")


@contextlib.contextmanager
def _checking(roundings: float | None) -> Iterator[None]:
    if roundings is not None and not 0 < roundings < torch.inf:
        raise ValueError(f"roundings must be a positive number, not {roundings!r}.")
    with torch.inference_mode(False), torch.enable_grad(), true_float32(), _reported("Backward"):
        yield


@contextlib.contextmanager
def _reported(what: str) -> Iterator[None]:
    try:
        yield
    except BackwardError as error:
        raise AssertionError(f"{what} raised {error}") from error.__cause__
