"""Scaled dot-product attention on half tensors of shape (batch, heads, rows, columns)."""

from typing import Any

import torch
from torch import Tensor

from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._graph_ops import graph_op
from halfwise.kernels._memory import empty_like, is_large
from halfwise.kernels._survey import survey
from halfwise.kernels._tensors import HALF_CODES
from halfwise.kernels.attention import reference
from halfwise.kernels.attention.reference import Attention as Attention

Grads = tuple[Tensor, Tensor, Tensor]


def _fake_forward(_: Attention, query: Tensor, key: Tensor, value: Tensor, *masks: Any) -> Tensor:
    if masks[1] is None and query.shape[3] == value.shape[3]:
        return _fake_like(query)
    return query.new_empty((*query.shape[:3], value.shape[3]))


def _fake_like(input: Tensor) -> Tensor:
    return _with_dense_rows(torch.empty_like(_with_dense_rows(input)))


@graph_op(_fake_forward)
def attention_forward(
    plan: Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
) -> Tensor:
    """Return the result, rounded once. `mask` is added to the scores, and `keep` is dropout's.

    Its layout is the stock op's: the query's without dropout, and contiguous with it.
    """
    inputs = _checked(query, key, value, mask, keep)
    if kernels := kernels_for(*(tensor for tensor in inputs if tensor is not None)):
        is_alike = keep is None and query.shape[3] == value.shape[3]
        shape = (*query.shape[:3], value.shape[3])
        out = _result(inputs[0] if is_alike else query.new_empty(shape))
        if out is not None:
            kernels.attention_forward(_problem(plan, *inputs), _heads(out), torch.get_num_threads())
            return out
    return reference.forward(plan, query, key, value, mask, keep)


@graph_op(lambda plan, grad, *inputs: tuple(map(_fake_like, inputs[:3])))
def attention_backward(
    plan: Attention,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
) -> Grads:
    """Return the gradients of the query, key and value, each rounded once."""
    inputs = _checked(query, key, value, mask, keep)
    if (grad.shape, grad.dtype) != ((*query.shape[:3], value.shape[3]), query.dtype):
        raise ValueError("grad must have the shape and type of the result")
    if kernels := kernels_for(grad, *(tensor for tensor in inputs if tensor is not None)):
        grad = _with_dense_rows(grad)
        grads: Any = tuple(map(_result, inputs[:3]))
        if grads[0] is not None:
            places = _heads(grad), tuple(map(_heads, grads))
            kernels.attention_backward(_problem(plan, *inputs), *places, torch.get_num_threads())
            return grads
    return reference.backward(plan, grad, query, key, value, mask, keep)


class AttentionLaunch:
    """The native kernels' arguments for one form of input with no mask. It trusts addresses."""

    def __init__(
        self, plan: Attention, inputs: tuple[Tensor, Tensor, Tensor, None, Tensor | None]
    ) -> None:
        self.plan = plan
        self._code, *problem = _problem(plan, *inputs)
        self._strides, self._rest = [heads[1:] for heads in problem[:5]], problem[5:]
        self.scores = (*inputs[0].shape[:3], inputs[1].shape[2])
        # The gradient's strides, for each form of it and the inputs that has been checked.
        self.backward_forms: dict[bytes | None, tuple[int, ...]] = {}

    @classmethod
    def again(cls, plan: Attention, *inputs: Any) -> "AttentionLaunch | None":
        """Return a launch for later calls of this one's form, if they need no copies."""
        query, _, value, *_ = inputs
        is_plain = all(a is b for a, b in zip(_checked(*inputs), inputs, strict=True))
        # Results are then made like the inputs, with dense rows.
        is_plain &= all(torch.empty_like(t).stride(-1) == 1 and not is_large(t) for t in inputs[:3])
        is_served = is_plain and query.shape[3] == value.shape[3] and kernels_for(*inputs[:3])
        return cls(plan, inputs) if is_served else None

    def forward(
        self, kernels: Any, query: Tensor, places: list[int], keep: Tensor | None
    ) -> Tensor:
        """`places` are those of the query, key and value."""
        out = torch.empty_like(query) if keep is None else query.new_empty(query.shape)
        problem = self._problem([*places, 0 if keep is None else keep.data_ptr()])
        kernels.attention_forward(problem, _heads(out), torch.get_num_threads())
        return out

    def backward(self, kernels: Any, form: bytes, places: list[int], inputs: Any) -> Grads:
        """`places` are those of the gradient, query, key, value and dropout's mask."""
        grad = places[0], *self.backward_forms[form]
        grads: Any = tuple(map(torch.empty_like, inputs))
        problem, out = self._problem(places[1:]), tuple(map(_heads, grads))
        kernels.attention_backward(problem, grad, out, torch.get_num_threads())
        return grads

    def learn_backward(self, grad: Tensor, *inputs: Any) -> None:
        """Trust the form of these arguments, which `attention_backward` has just taken."""
        *tensors, _, keep = inputs
        other = self.again(self.plan, *inputs)
        mine = self._code, self._strides, self._rest
        is_same = other is not None and (other._code, other._strides, other._rest) == mine
        if (
            is_same
            and grad.is_cpu
            and grad.stride(-1) == 1
            and (form := survey((grad, *tensors, keep))[0])
        ):
            self.backward_forms[form] = grad.stride()[:3]

    def _problem(self, places: list[int]) -> Any:
        (query, key, value, keep), (a, b, c, d, e) = places, self._strides
        return self._code, (query, *a), (key, *b), (value, *c), (0, *d), (keep, *e), *self._rest


def attention_fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Tell whether these are half tensors, not empty, and of shapes that go together."""
    if not (
        query.dim() == key.dim() == value.dim() == 4
        and query.dtype == key.dtype == value.dtype
        and query.dtype in HALF_CODES
        and query.numel()
        and value.numel()
        and key.shape[:3] == value.shape[:3]
        and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
        and query.shape[1] % key.shape[1] == 0
    ):
        return False
    if mask is None:
        return True
    sizes = zip(mask.shape[::-1], (key.shape[2], *query.shape[2::-1]), strict=False)
    return 2 <= mask.dim() <= 4 and all(size in (1, whole) for size, whole in sizes)


def _checked(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, keep: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return the inputs as the C++ takes them."""
    if not attention_fits(query, key, value, mask):
        raise ValueError("attention needs half tensors with four dimensions that go together")
    scores = (*query.shape[:3], key.shape[2])
    if mask is not None:
        if mask.dtype != query.dtype:
            raise TypeError("the mask must have the query's type")
        mask = _with_dense_rows(mask.expand(*mask.shape[:-1], key.shape[2])).expand(scores)
    if keep is not None:
        if keep.shape != scores or keep.dtype not in (torch.bool, torch.uint8):
            raise ValueError(f"keep must be booleans, or bytes of 0 and 1, of shape {scores}")
        keep = _with_dense_rows(keep)
    return _with_dense_rows(query), _with_dense_rows(key), _with_dense_rows(value), mask, keep


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _result(like: Tensor) -> Tensor | None:
    out = empty_like(like)
    return None if out is None else _with_dense_rows(out)


def _heads(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0, 0) if tensor is None else (tensor.data_ptr(), *tensor.stride()[:3])


def _problem(plan: Attention, *inputs: Any) -> Any:
    query, key, value, _, keep = inputs
    batch, heads, queries, width = query.shape
    sizes = batch, heads, key.shape[1], queries, key.shape[2], width, value.shape[3]
    options = plan.scale, 1.0 if keep is None else plan.keep_scale, plan.causal
    return HALF_CODES[query.dtype], *map(_heads, inputs), *sizes, *options
