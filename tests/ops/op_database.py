"""Runs PyTorch's own op database under halfwise, and prints what fails as JSON.

    python op_database.py DEVICE [SAMPLES_PER_OP [PART PARTS]]

It needs a process of its own, because importing the database changes torch's global settings.
"""

import contextlib
import itertools
import json
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import halfwise as hw

# Which float inputs are half, by their order in the call.
LAYOUTS = {
    "float32": lambda place: False,
    "half": lambda place: True,
    "first half": lambda place: place == 0,
    "rest half": lambda place: place > 0,
}


def run(op, sample, policy, is_half=LAYOUTS["float32"], in_place=False, seed_like=torch.ones_like):
    """Return the outputs and gradients of one sample. Backward runs outside the policy."""
    leaves = []

    def fresh(tensor):
        if tensor.dtype != torch.float32:
            return tensor.clone()
        dtype = policy if is_half(len(leaves)) else torch.float32
        leaves.append(tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad))
        return leaves[-1].clone() if in_place else leaves[-1]

    call = sample.input, sample.args, sample.kwargs
    input, args, kwargs = tree_map_only(torch.Tensor, fresh, call)
    torch.manual_seed(0)
    with hw.autocast(policy) if policy else contextlib.nullcontext():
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


def faults(op, sample, in_place):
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
        yield "float32 policy: not stock's bits"
    for half, (layout, is_half) in itertools.product([torch.half, torch.bfloat16], LAYOUTS.items()):
        try:
            outputs, _ = run(op, sample, half, is_half, in_place)
            assert len(outputs) == len(expected[0]), "another number of outputs"
        except Exception as error:
            yield f"{half}, {layout}: {type(error).__name__}: {str(error)[:200]}"


def main(device, count="4", part="0", parts="1"):
    warnings.simplefilter("ignore")
    failures, ran = {}, 0
    for op in op_db[int(part) :: int(parts)]:
        samples = samples_of(op, device, int(count))
        ran += bool(samples)
        for sample in samples:
            for in_place in (False, True)[: 1 + bool(op.inplace_variant)]:
                for fault in faults(op, sample, in_place):
                    failures.setdefault(op.name + "_" * in_place, fault)
    print(json.dumps({"ran": ran, "failures": failures}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
