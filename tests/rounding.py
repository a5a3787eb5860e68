"""Measuring error against float64, in units of one rounding."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def roundings(actual, exact, dtype=None):
    """Return the L2 error over that of rounding `exact` to `dtype`: about 1 is the best possible.

    It is infinite if `actual` holds a NaN or inf where the rounded `exact` does not.
    """
    assert actual.shape == exact.shape
    info = torch.finfo(dtype or actual.dtype)
    actual, exact = (t.detach().cpu().double().flatten() for t in (actual, exact))
    fits = exact.abs() <= info.max
    actual, exact = actual[fits], exact[fits]
    if not actual.isfinite().all():
        return float("inf")
    spacing = exact.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps
    return float((actual - exact).norm() / (spacing.norm() / 12**0.5)) if exact.numel() else 0.0


def derivatives(fn, inputs, half, context=None):
    """Return the output, gradients and second derivatives of `fn`, as three lists.

    The directions are seeded and exact in `half`. Only the forward pass runs inside `context`.
    """
    generator = torch.Generator().manual_seed(1)

    def direction(like):
        values = torch.randn(like.shape, generator=generator, device="cpu").to(half)
        return torch.empty_like(like).copy_(values)

    leaves = [t for t in inputs if t.requires_grad]
    output = fn(*inputs) if context is None else context(fn)(*inputs)
    seed = direction(output).requires_grad_()
    first = torch.autograd.grad(output, leaves, seed, retain_graph=True)
    grads = torch.autograd.grad(output, leaves, seed, create_graph=True)
    live = [(grad, along) for grad in grads for along in [direction(grad)] if grad.requires_grad]
    second = torch.autograd.grad(
        [grad for grad, _ in live],
        [*leaves, seed],
        [along for _, along in live],
        allow_unused=True,
        materialize_grads=True,
    )
    return [output], list(first), list(second)


def worst_roundings(fn, inputs, half, context=None, mixed=()):
    """Return the worst error in each of three orders of derivative, against float64.

    Float inputs are rounded to `half`; those at the positions in `mixed` are then held in float32.
    """

    def held(dtype_at):
        return [
            t.detach().to(half).to(dtype_at(i)).requires_grad_() if t.is_floating_point() else t
            for i, t in enumerate(inputs)
        ]

    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        exact = derivatives(fn, held(lambda _: torch.float64), half)
    actual = derivatives(fn, held(lambda i: torch.float32 if i in mixed else half), half, context)
    return [
        max(
            (roundings(a, e, half) for a, e in zip(got, want, strict=True) if e.norm() > 1e-12),
            default=0.0,
        )
        for got, want in zip(actual, exact, strict=True)
    ]
