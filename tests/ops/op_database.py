"""Runs PyTorch's own op database under halfwise, and prints what fails as JSON.

    python op_database.py DEVICE [SAMPLES_PER_OP [PART PARTS]]

It needs a process of its own, because importing the database changes torch's global settings.
"""

import contextlib
import copy
import itertools
import json
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import halfwise as hw
from halfwise.policy._names import canonical, catalogue
from halfwise.policy._table import Kind, default_entry

# Which float inputs are half, by their order in the call.
LAYOUTS = {
    "float32": lambda place: False,
    "half": lambda place: True,
    "first half": lambda place: place == 0,
    "rest half": lambda place: place > 0,
}

# A whole tensor may be off by this many roundings, and by this many times stock float32's error.
ROUNDINGS, STOCK_ERRORS = 4, 4
COMPARED = set()


def run(op, sample, policy, is_half=LAYOUTS["float32"], in_place=False, seed_like=torch.ones_like):
    """Return the outputs and gradients of one sample. Backward runs outside the policy.

    With `None` or float64 for a policy, it is stock PyTorch.
    """
    leaves = []

    def fresh(tensor):
        if tensor.dtype != torch.float32:
            return tensor.clone()
        dtype = policy if is_half(len(leaves)) else torch.float32
        leaves.append(tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad))
        return leaves[-1].clone() if in_place else leaves[-1]

    call = sample.input, sample.args, sample.kwargs
    input, args, kwargs = tree_map_only(torch.Tensor, fresh, call)
    # Seeding devices that are absent takes longer than most ops do.
    (torch if torch.cuda.is_initialized() else torch.default_generator).manual_seed(0)
    with contextlib.nullcontext() if policy in (None, torch.float64) else hw.autocast(policy):
        result = (op.inplace_variant if in_place else op)(input, *args, **kwargs)
    outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
    shown = tree_leaves(sample.output_process_fn_grad(result))
    live = [t for t in shown if isinstance(t, torch.Tensor) and t.requires_grad]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    grads = []
    if live and wanted:
        seeds = [seed_like(t) for t in live]
        grads = torch.autograd.grad(live, wanted, seeds, allow_unused=True)
    return outputs, list(grads)


def samples_of(op, device, count):
    """Return about `count` of the op's float32 samples."""
    if torch.float32 not in op.supported_dtypes(device):
        return []
    has_grad = op.supports_autograd and torch.float32 in op.supported_backward_dtypes(device)
    samples = list(op.sample_inputs(device, torch.float32, requires_grad=has_grad))
    # Spread over the list, whose first samples are often empty or scalar.
    return samples[:: -max(1, len(samples) // count)]


def has_values(op):
    """Tell whether the op's result is defined, and not whatever the memory held."""
    return "empty" not in op.name and not op.name.startswith("resize")


def are_same(actual, expected):
    try:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


def exact_in_half(sample):
    """Return the sample with values that every float type holds, so all runs get the same."""

    def rounded(tensor):
        if tensor.dtype != torch.float32:
            return tensor
        return tensor.detach().bfloat16().half().float().requires_grad_(tensor.requires_grad)

    result = copy.copy(sample)
    call = sample.input, sample.args, sample.kwargs
    result.input, result.args, result.kwargs = tree_map_only(torch.Tensor, rounded, call)
    return result


def uneven_like(tensor):
    """Return a gradient to feed in. With all ones, a softmax's or a norm's would be zero."""
    if tensor.layout != torch.strided:
        return torch.ones_like(tensor)
    steps = torch.arange(tensor.numel(), device=tensor.device).reshape(tensor.shape)
    return (steps * 7 % 11 / 8 + 0.5).to(tensor.dtype)


def allowed_types(op, sample, half, is_half, in_place):
    """Return the types that the op's rule allows for a result that stock gives in float32."""
    given = tree_leaves((sample.input, sample.args, sample.kwargs))
    floats = [t for t in given if isinstance(t, torch.Tensor) and t.dtype == torch.float32]
    types = [half if is_half(place) else torch.float32 for place in range(len(floats))]
    name = canonical(op.name)
    entry = default_entry(name)
    if not types or name not in catalogue() or entry.kind in (Kind.UNTOUCHED, Kind.COMPOSITE):
        return {half, torch.float32}
    if in_place or sample.kwargs.get("inplace") or entry.kind is Kind.NORM:
        return {types[0]}
    if "dtype" in sample.kwargs:
        return {half, torch.float32}
    if entry.rule != "follow":
        return {half if entry.rule == "half" else torch.float32}
    # As in PyTorch, a tensor with no dimensions counts as a number.
    deciding = [dtype for dtype, t in zip(types, floats, strict=True) if t.dim()] or types
    return {torch.float32 if torch.float32 in deciding else half}


def type_fault(actual, stock, exact, allowed):
    if stock.dtype != torch.float32 or exact.dtype != torch.float64:
        allowed = {stock.dtype, *(allowed if stock.dtype == torch.float32 else ())}
    if actual.dtype not in allowed:
        return f"{actual.dtype}, not {' or '.join(sorted(map(str, allowed)))}"
    return None


def value_fault(actual, stock, exact, dtype, floor=0.0):
    """Say how far a result is from float64's, if rounding to `dtype` does not explain that.

    It is judged as if its elements were at least `floor` in size.
    """
    if actual is None or exact is None:
        present = exact if actual is None else actual
        return "missing on one side" if present is not None and present.to_dense().any() else None
    if actual.shape != exact.shape:
        return f"shape {tuple(actual.shape)}, not {tuple(exact.shape)}"
    if not (actual.is_floating_point() or actual.is_complex()):
        return None if are_same(actual, exact) or are_same(actual, stock) else "other integers"
    wide = torch.complex128 if actual.is_complex() else torch.float64
    actual, stock, exact = (t.detach().to_dense().to(wide) for t in (actual, stock, exact))
    info = torch.finfo(dtype)
    fits = (exact.abs() < info.max) & stock.isfinite()
    if (exact.isinf() & (stock == exact) & (actual != exact)).any():
        return "an infinity is lost"
    actual, stock, exact = actual[fits], stock[fits], exact[fits]
    rounding = info.eps / 2 * exact.abs().clamp(min=max(floor, info.tiny)).norm()
    error = (actual - exact).norm()
    if error <= ROUNDINGS * rounding + STOCK_ERRORS * (stock - exact).norm():
        return None
    return f"off by {error / rounding:.1f} roundings of {dtype}"


def faults(op, sample, in_place):
    """Yield what was checked and how it failed, for each failure on one sample."""
    try:
        expected = run(op, sample, None, in_place=in_place)
    except Exception:
        return  # It does not run in float32 either.

    def gives_stock_bits(policy):
        return are_same(run(op, sample, policy, in_place=in_place), expected)

    # Some stock kernels differ from run to run.
    if (
        has_values(op)
        and not gives_stock_bits(torch.float32)
        and all(map(gives_stock_bits, [None] * 50))
    ):
        yield "bits", "float32 policy: not stock's bits"
    rounded, references = exact_in_half(sample), None
    with contextlib.suppress(Exception):  # The op has no float64, or rounding left its domain.
        references = [
            run(op, rounded, dtype, LAYOUTS["half" if dtype else "float32"], in_place, uneven_like)
            for dtype in (None, torch.float64)
        ]
    for half, (layout, is_half) in itertools.product([torch.half, torch.bfloat16], LAYOUTS.items()):
        place = f"{half}, {layout}"
        try:
            given = rounded if references else sample
            outputs, grads = run(op, given, half, is_half, in_place, uneven_like)
            assert len(outputs) == len(expected[0]), "another number of outputs"
        except Exception as error:
            yield "runs", f"{place}: {type(error).__name__}: {str(error)[:200]}"
            continue
        if not references:
            continue
        (stock, stock_grads), (exact, exact_grads) = references
        COMPARED.add(op.name)
        allowed = allowed_types(op, sample, half, is_half, in_place)
        for results in zip(outputs, stock, exact, strict=True):
            if fault := type_fault(*results, allowed):
                yield "type", f"{place}: {fault}"
            # A float32 result from half inputs has no excuse for an error of half's size.
            dtype = half if results[0].dtype == half else torch.float32
            floor = float(dtype != half)
            if has_values(op) and (fault := value_fault(*results, dtype, floor)):
                yield "value", f"{place}: {fault}"
        for results in itertools.zip_longest(grads, stock_grads, exact_grads):
            # Derivatives such as 1 - tanh**2 cancel, so they are judged by the gradient fed in.
            if has_values(op) and (fault := value_fault(*results, half, 1.0)):
                yield "gradient", f"{place}: {fault}"


def main(device, count="4", part="0", parts="1"):
    warnings.simplefilter("ignore")
    failures, ran = {}, 0
    for op in op_db[int(part) :: int(parts)]:
        samples = samples_of(op, device, int(count))
        ran += bool(samples)
        for sample in samples:
            for in_place in (False, True)[: 1 + bool(op.inplace_variant)]:
                for check, fault in faults(op, sample, in_place):
                    name = ".".join(filter(None, [op.name + "_" * in_place, op.variant_test_name]))
                    key = f"{name} {check}"
                    failures.setdefault(key, f"{fault}, for {sample.summary()[:250]}")
    print(json.dumps({"ran": ran, "compared": len(COMPARED), "failures": failures}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
