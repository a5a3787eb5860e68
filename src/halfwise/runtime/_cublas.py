"""Keeping cuBLAS's sums in float32 while any thread works under a policy.

By default cuBLAS may split a half product and add the parts in half. A product with `out_dtype=`
would not, but casting its result costs a launch, and five times the result's traffic. That leaves
PyTorch's switches, which are process-wide: this is the only state outside a model that we change.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from halfwise._compat import torch_autograd
from halfwise._compat.torch_compile import never_a_frame
from halfwise._core import tensors_in

_SWITCHES = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_matmul = torch.backends.cuda.matmul
# The garbage collector may drop a hold on a thread that has the lock.
_lock = threading.RLock()
_holds: set[int] = set()
_turned_off: list[str] = []
_of_backward: "weakref.WeakValueDictionary[int, Float32Sums]" = weakref.WeakValueDictionary()


class Float32Sums:
    """Keeps the switches off until it is released or dropped. The last one turns them back on."""

    @never_a_frame
    def __init__(self) -> None:
        with _lock:
            _holds.add(id(self))
            for name in _SWITCHES if len(_holds) == 1 else ():
                if getattr(_matmul, name):
                    _turned_off.append(name)
                    setattr(_matmul, name, False)

    @never_a_frame
    def release(self) -> None:
        with _lock:
            _holds.discard(id(self))
            while _turned_off and not _holds:
                setattr(_matmul, _turned_off[-1], True)
                _turned_off.pop()

    __del__ = release


def float32_sums_in_backward() -> None:
    """Keep the switches off for the rest of the running backward pass.

    A pass that raises makes no callback, but it does drop it, and the hold with it.
    """
    if (number := torch_autograd.backward_number()) != -1 and number not in _of_backward:
        hold = _of_backward[number] = Float32Sums()
        torch_autograd.after_backward(hold.release)


def with_float32_sums(graph: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the switches off in a compiled graph, and in its backward pass."""

    def run(*inputs: Any) -> Any:
        hold = Float32Sums()
        try:
            results = graph(*inputs)
        finally:
            hold.release()
        for node in filter(None, {result.grad_fn for result in tensors_in(results)}):
            node.register_prehook(lambda _: float32_sums_in_backward())
        return results

    return run
