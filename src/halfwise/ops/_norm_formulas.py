"""The first and second derivatives of a norm, in float32 ops that autograd can differentiate.

With r = rstd, z = (x - mean) r, the incoming gradient g, the weight w, and E for the mean over the
values that share statistics, the gradients are

    dx = r (w g - E[w g] - z E[w g z]),    dw = sum(g z),    db = sum(g).

`second` differentiates sum(v dx) + sum(p dw) + sum(q db). An RMS norm has no terms like E[w g],
and with fixed statistics there are no means at all.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.kernels.normalise import ChannelNorm, RowNorm

Grads = Sequence[Tensor | None]


class Formulas:
    """Widens each tensor once, so that its several uses are summed in float32."""

    def __init__(
        self,
        plan: RowNorm | ChannelNorm,
        grad: Tensor,
        input: Tensor,
        weight: Tensor | None,
        mean: Tensor | None,
        rstd: Tensor,
    ) -> None:
        self._shape = sizes = tuple(input.shape)
        self._centred = mean is not None
        self._fixed = isinstance(plan, ChannelNorm) and not plan.training
        # Statistics are shared along `_cell` and `_across`, and the weight along `_cell` too.
        self._view: tuple[int, ...]
        self._weight_view: tuple[int, ...]
        self._cell: tuple[int, ...]
        if isinstance(plan, RowNorm):
            self._weight_shape = plan.shape
            self._view = rstd.numel(), input.numel() // rstd.numel()
            self._weight_view, self._cell, self._across = (1, self._view[1]), (), 1
        else:
            groups = plan.groups or sizes[1]
            self._weight_shape = sizes[1:2]
            self._view = sizes[0], groups, sizes[1] // groups, *sizes[2:]
            self._weight_view = 1, *self._view[1:3], *[1] * len(sizes[2:])
            plane = tuple(range(3, len(self._view)))
            self._cell, self._across = plane if plan.groups else (0, *plane), 2
        self._count = input.numel() // rstd.numel()
        self.g = self._wide(grad)
        self.w = rstd.new_ones(self._weight_view) if weight is None else self._parameter(weight)
        self.z, self.r = self._standardise(input, mean, rstd, plan.eps)

    def first(self, wanted: Sequence[bool]) -> Grads:
        """Return the wanted gradients of the input, the weight and the bias."""
        g, z, r, w = self.g, self.z, self.r, self.w
        g_sum, gz = self._cells(g), self._cells(g * z)
        dx = None
        if wanted[0]:
            dx = w * g
            if not self._fixed:
                dx = dx - self._offset(w * g_sum) - z * self._mean(w * gz)
            dx = (dx * r).reshape(self._shape)
        return dx, self._total(gz) if wanted[1] else None, self._total(g_sum) if wanted[2] else None

    def second(self, directions: Grads, wanted: Sequence[bool]) -> Grads:
        """Return the wanted derivatives by the incoming gradient, the input and the weight."""
        g, z, r, w = self.g, self.z, self.r, self.w
        along_x, along_w, along_b = directions
        v = torch.zeros_like(z) if along_x is None else self._wide(along_x)
        p = w.new_zeros(()) if along_w is None else self._parameter(along_w)
        q = w.new_zeros(()) if along_b is None else self._parameter(along_b)
        # Under vmap, a sum cannot be updated in place by a term with more batch dimensions.
        add = Tensor.addcmul_ if torch_tensors.is_ordinary(g, v, p, q) else Tensor.addcmul
        by_g = by_x = by_w = None
        wr = w * r
        if self._fixed:
            by_g = add(torch.addcmul(q, z, p), v, wr) if wanted[0] else None
            by_x = g * (p * r) if wanted[1] and along_w is not None else None
            by_w = self._total(self._cells(g * v) * r) if wanted[2] else None
            return self._restore(by_g), self._restore(by_x), by_w

        v_mean, vz = self._offset(self._cells(v)), self._mean(self._cells(v * z))
        if wanted[0]:
            by_g = add(torch.addcmul(q - wr * v_mean, z, p - wr * vz), v, wr)
        if wanted[1] or wanted[2]:
            g_sum, gz = self._cells(g), self._cells(g * z)
            projected = self._cells(g * v) - v_mean * g_sum - vz * gz
            by_w = self._total(projected * r) if wanted[2] else None
        if wanted[1]:
            h_mean, hz = self._offset(w * g_sum), self._mean(w * gz)
            constant = r * (h_mean * vz + v_mean * hz)
            slope = r * (2 * vz * hz - self._mean(w * projected))
            if along_w is not None:
                constant = constant - self._offset(p * g_sum)
                slope = slope - self._mean(p * gz)
            by_x = torch.addcmul(r * constant, z, r * slope)
            by_x = add(add(by_x, g, r * (p - wr * vz)), v, -r * (r * hz))
        return self._restore(by_g), self._restore(by_x), by_w

    def _standardise(
        self, input: Tensor, mean: Tensor | None, rstd: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        x, dims = self._wide(input), (*self._cell, self._across)
        if torch.is_grad_enabled() and not self._fixed:  # The saved statistics have no history.
            x = x - x.mean(dims, keepdim=True) if self._centred else x
            rstd = (x.square().mean(dims, keepdim=True) + eps).rsqrt()
            return x * rstd, rstd
        shape = [1 if dim in dims else size for dim, size in enumerate(self._view)]
        rstd = rstd.reshape(shape)
        if input.dtype == torch.float32:  # Then `x` is no copy.
            x = x.clone()
        return (x if mean is None else x.sub_(mean.reshape(shape))).mul_(rstd), rstd

    def _wide(self, tensor: Tensor) -> Tensor:
        return tensor.float().reshape(self._view)

    def _parameter(self, tensor: Tensor) -> Tensor:
        return tensor.float().reshape(self._weight_view)

    def _restore(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.reshape(self._shape)

    def _cells(self, tensor: Tensor) -> Tensor:
        """Sum over the values that share both statistics and a weight."""
        return tensor.sum(self._cell, keepdim=True) if self._cell else tensor

    def _mean(self, cells: Tensor) -> Tensor:
        return cells.sum(self._across, keepdim=True) / self._count

    def _offset(self, cells: Tensor) -> Tensor:
        """Return a mean that is only there if the norm subtracts one."""
        return self._mean(cells) if self._centred else self.r.new_zeros(())

    def _total(self, cells: Tensor) -> Tensor:
        return cells.sum(0).reshape(self._weight_shape)
