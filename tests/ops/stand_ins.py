"""Comparing an op under a policy with the stock op, where a fast path stands in for it."""

import contextlib

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import halfwise as hw

HALF = torch.bfloat16


def listed(result):
    return list(result) if isinstance(result, tuple) else [result]


def nodes(result):
    """Return the names of the autograd nodes behind a result."""
    seen, todo = set(), [tensor.grad_fn for tensor in listed(result)]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [child for child, _ in node.next_functions]
    return {node.name().removesuffix("Backward").replace("_Repeated", "_") for node in seen}


def leaves(inputs, dtype, half=HALF):
    """Return new leaves in `dtype` with the inputs' layouts, and values that `half` holds."""
    return [
        t.detach().to(half).to(dtype).requires_grad_() if t.is_floating_point() else t
        for t in inputs
    ]


def directions(tensors, half=HALF):
    generator = torch.Generator().manual_seed(1)
    drawn = (torch.randn(t.shape, generator=generator, device="cpu") for t in tensors)
    return [values.to(half).to(t.dtype) for values, t in zip(drawn, tensors, strict=True)]


def run(fn, inputs, context=None):
    """Return the outputs of a seeded call, as a list."""
    torch.manual_seed(3)
    with context or contextlib.nullcontext():
        return listed(fn(*inputs))


def gradients(outputs, inputs, half=HALF, **options):
    live = [output for output in outputs if output.requires_grad]
    wanted = [t for t in inputs if t.requires_grad]
    options |= {"allow_unused": True, "materialize_grads": True}
    return list(torch.autograd.grad(live, wanted, directions(live, half), **options))


def assert_near(actual, exact, half=HALF, roundings=1.0):
    """Check the relative L2 errors. One rounding costs at most half an epsilon."""
    for place, (got, want) in enumerate(zip(actual, exact, strict=True)):
        assert got.shape == want.shape
        error, size = (got.double() - want).norm(), want.double().norm()
        assert error <= roundings * torch.finfo(half).eps / 2 * size + 1e-6, (place, error / size)


def layout(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_like_stock(fn, inputs, node=None, half=HALF, roundings=1.0):
    """Check values and gradients against float64; layouts and random numbers against float32."""
    stock = run(fn, leaves(inputs, torch.float32, half))
    state = torch.get_rng_state()
    wide, ours = leaves(inputs, torch.float64, half), leaves(inputs, half, half)
    exact = run(fn, wide, sdpa_kernel(SDPBackend.MATH))
    outputs = run(fn, ours, hw.autocast(half))
    assert torch.equal(torch.get_rng_state(), state)
    assert node is None or node in nodes(tuple(outputs)), "the fast path did not run"
    assert {output.dtype for output in outputs} == {half}
    assert list(map(layout, outputs)) == list(map(layout, stock))
    assert_near(outputs, exact, half, roundings)
    assert_near(gradients(outputs, ours, half), gradients(exact, wide, half), half, roundings)
