"""The half copies that half ops read in place of weights.

The uses of a weight share one copy, but each has its own autograd node, so their gradients add up
in the weight's type. A copy is reused only while nothing can have written the weight unseen.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from halfwise import kernels
from halfwise._compat import torch_autograd, torch_dispatch, torch_storage, torch_tensors
from halfwise._core import is_capturing
from halfwise.ops import HALVES, LARGE, cast_gradient, converted, forget_source
from halfwise.runtime._held_copies import HeldCopies
from halfwise.runtime._shared_casts import SharedCasts

# The attribute of a weight's storage that holds its kept copy, which so lives and dies with it.
_KEPT = "_halfwise_copy"
# The attribute of a storage that a CUDA graph uses. Its replays write unseen, and at any time.
_IN_GRAPH = "_halfwise_in_graph"

# After these, memory can be written at any time through what they returned.
GIVE_ADDRESS = frozenset(
    {
        Tensor.data_ptr,
        Tensor.untyped_storage,
        Tensor.storage,
        vars(Tensor)["__cuda_array_interface__"].__get__,
    }
)
_ALIAS = frozenset(
    {
        *(getattr(Tensor.data, name) for name in ("__get__", "__set__")),
        *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.set_, Tensor.share_memory_),
        *(Tensor.resize_, Tensor.resize_as_),  # These need their tensor unsealed.
    }
)


@functools.cache
def may_write_unseen(func: Callable[..., Any]) -> bool:
    """Tell whether a call may lead to a write that its argument's version counter misses."""
    if func in GIVE_ADDRESS or func in _ALIAS:
        return True
    if isinstance(func, torch_dispatch.OPERATOR_TYPES):
        namespace, _, name = torch_dispatch.operator_name(func).partition("::")
        return namespace != "aten" or name.startswith("_fused_")
    home = getattr(func, "__module__", None) or ""
    return home.startswith("torch.distributed") or getattr(func, "__name__", "")[:7] == "_fused_"


class _Copy:
    """A weight's values in half, and what shows that both are still as they were."""

    __slots__ = ("_fits", "_versions", "form", "tensor")

    def __init__(self, weight: Tensor, tensor: Tensor, form: tuple[Any, ...]) -> None:
        self.tensor, self.form = tensor, form
        self._versions = torch_tensors.version(weight), torch_tensors.version(tensor)
        self._fits: bool | None = None

    def is_current(self, weight: Tensor) -> bool:
        versions = torch_tensors.version(weight), torch_tensors.version(self.tensor)
        is_usable = not self.tensor.is_inference() or torch.is_inference_mode_enabled()
        return versions == self._versions and is_usable

    def fits(self) -> bool:
        if self._fits is None:
            self._fits = _fits(self.tensor)
        return self._fits


class Copies:
    """The copies that one thread has made since it entered its outermost scope."""

    def __init__(self, is_block: bool = False) -> None:
        self._held = HeldCopies(_KEPT) if is_block else None
        # `None` stands for a storage whose address has been given out.
        self._made: weakref.WeakKeyDictionary[UntypedStorage, dict[Any, _Copy] | None]
        self._made = weakref.WeakKeyDictionary()
        # For each prepared model, the weights that it usually reads once and has not yet read.
        self.unread: dict[Any, dict[int, int]] = {}
        # Most weights are read once. So at first a weight, its version and its cast are only noted.
        self._first_reads: dict[int, tuple[Tensor, UntypedStorage, int, Tensor]] = {}
        self.shared = SharedCasts(_read)
        # The last frozen half weight that the model widened, its version, and the wide copy.
        self._widened: tuple[Tensor, int, weakref.ref[Tensor]] | None = None
        self.last_input: list[Any] = []  # An 8-bit copy, which goes stale as the others do.
        self._is_captured = is_capturing()

    def read(self, tensor: Tensor, half: torch.dtype, keeps: bool) -> Tensor | None:
        """Return `tensor.to(half)`, or `None` for a weight that is beyond the range of `half`.

        With `keeps`, a parameter's copy outlasts the scope.
        """
        if not tensor.is_cpu and is_capturing():
            # A CUDA graph may read only the copies that it makes, and nothing else may read those.
            if isinstance(tensor, nn.Parameter):
                note_in_graph(tensor)
            if not self._is_captured:
                self._shelve()  # A noted cast keeps alive a leaf's node, which has another stream.
                return converted(tensor, half)
            keeps = False
        elif self._held and not torch.is_grad_enabled() and torch_autograd.is_inference():
            held = _held_copy(self._held, tensor, half, keeps)
            if held is not None:
                return held
        keeps = keeps and is_worth_keeping(tensor)
        if type(tensor) is nn.Parameter and _is_cheap_to_read(tensor, half):
            storage = tensor.untyped_storage()
            if keeps:
                copy = _sealed_copy(tensor, storage, _form(tensor, half))
                # In inference mode the cast would lack the version counter that its data needs.
                is_eager = not (
                    torch_dispatch.has_dispatch_mode() or torch.is_inference_mode_enabled()
                )
                if copy and is_eager:
                    return torch_storage.cast_from(tensor, copy.tensor)
            elif kernels.is_tiny(tensor.numel()):  # Casting it again costs less than sharing.
                return tensor.to(dtype=half)
            elif id(tensor) not in self._first_reads and storage not in self._made:
                cast = tensor.to(dtype=half)
                if torch_storage.tensors_on(storage) == 1:
                    self._first_reads[id(tensor)] = (
                        tensor,
                        storage,
                        torch_tensors.version(tensor),
                        cast,
                    )
                return cast
        if id(tensor) in self.shared:
            return self.shared.read(tensor, half)
        base = torch_tensors.viewed(tensor)
        is_parameter = type(base) is not Tensor and isinstance(base, nn.Parameter)
        if not (is_parameter or (base.requires_grad and base.is_leaf)):
            if self._widened and self._widened[2]() is base:
                tensor = self._original(tensor, base)
            return converted(tensor, half)
        keeps = keeps and is_parameter and base is tensor
        copy = result = None
        if _is_plain(tensor):
            storage, form = tensor.untyped_storage(), _form(tensor, half)
            copy = _sealed_copy(tensor, storage, form) if keeps else None
            made = None if copy else self._shelf(tensor, storage, 1 + (base is not tensor))
            if made is not None and not ((copy := made.get(form)) and copy.is_current(tensor)):
                if keeps:
                    copy = made[form] = _refreshed([tensor], half)[0]
                else:
                    result = converted(tensor, half)
                    copy = made[form] = _Copy(tensor, result.detach(), form)
        if copy is None:
            result = converted(tensor, half)
            return result if not is_parameter or _fits(result) else None
        if half is torch.float16 and is_parameter and not copy.fits():
            return None
        if result is not None:
            return result
        is_trained = tensor.requires_grad and torch.is_grad_enabled()
        return _read(tensor, copy.tensor) if is_trained else copy.tensor.detach()

    def note_widened(self, weight: Tensor, copy: Tensor) -> None:
        """Let a half op read a frozen half weight in place of its float32 copy, as DoRA makes."""
        is_frozen = weight.dtype in HALVES and not weight.requires_grad
        if is_frozen and _is_plain(weight) and _is_plain(copy):
            self._widened = weight, torch_tensors.version(weight), weakref.ref(copy)

    def _original(self, view: Tensor, copy: Tensor) -> Tensor:
        """Return the same view of the weight that was widened, if both are still as they were."""
        assert self._widened is not None
        weight, version, _ = self._widened
        if (torch_tensors.version(weight), torch_tensors.version(copy)) != (version, 0):
            return view
        if (weight.device, weight.stride()) != (copy.device, copy.stride()):
            return view
        start = weight.storage_offset() + view.storage_offset()
        return weight.detach().as_strided(view.shape, view.stride(), start)

    def holds(self) -> bool:
        """Tell whether this is inference in a block, whose copies last from pass to pass."""
        return self._held is not None and torch_autograd.is_inference()

    def refresh(self, weights: Iterable[Tensor], half: torch.dtype) -> None:
        """Bring these weights' kept copies up to date in one launch, and not one for each."""
        if is_capturing():
            return
        stale = [
            (weight, made)
            for weight in weights
            if _is_plain(weight)
            and _KEPT in vars(storage := weight.untyped_storage())
            and (made := self._shelf(weight, storage, 1)) == {}
        ]
        for (_, made), copy in zip(stale, _refreshed([w for w, _ in stale], half), strict=True):
            made[copy.form] = copy

    def forget(self, tensors: Iterable[Tensor], for_good: bool) -> None:
        """Drop these tensors' copies. With `for_good`, make no others in this scope."""
        self._shelve()
        self._widened = None
        self.last_input.clear()
        for tensor in tensors:
            forget_source(tensor)
            self.shared.forget(tensor)
            if torch_tensors.is_ordinary(tensor):
                storage = tensor.untyped_storage()
                if self._held:
                    self._held.forget(storage, for_good)
                if for_good:
                    self._made[storage] = None
                elif made := self._made.get(storage):
                    made.clear()

    def clear(self) -> None:
        """Drop every copy, since code is about to run that the mode does not see."""
        if self._held:
            self._held.clear()
        self.clear_unwatched()

    def clear_unwatched(self) -> None:
        """Drop the copies that would miss another thread's write to their weight."""
        self._first_reads.clear()
        self._widened = None
        self.unread.clear()
        self.shared.clear()
        self.last_input.clear()
        for made in self._made.values():
            if made:
                made.clear()

    def _shelve(self) -> None:
        """Turn the casts that were only noted into copies that can be shared."""
        while self._first_reads:
            weight, storage, version, result = self._first_reads.popitem()[1]
            is_current = (torch_tensors.version(weight), torch_tensors.version(result)) == (
                version,
                0,
            )
            if (
                is_current
                and torch_tensors.is_ordinary(weight, result)
                and weight.untyped_storage() is storage
            ):
                made = self._made.setdefault(storage, {})
                if made is not None:
                    form = _form(weight, result.dtype)
                    made[form] = _Copy(weight, result.detach(), form)

    def _shelf(
        self, weight: Tensor, storage: UntypedStorage, known: int
    ) -> dict[Any, _Copy] | None:
        """Return a storage's copies, unless more than the `known` tensors can write to it."""
        self._shelve()
        is_mapped = weight.is_cpu and storage.is_shared()
        if is_mapped or torch_storage.tensors_on(storage) > known:
            if made := self._made.get(storage):
                made.clear()
            return None
        return self._made.setdefault(storage, {})


class _Read(torch.autograd.Function):
    """A cast whose result already exists."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        ctx.dtype = weight.dtype
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        return cast_gradient(ctx, grad), None


_read = torch_autograd.direct_apply(_Read)


def _held_copy(held: HeldCopies, tensor: Tensor, half: torch.dtype, keeps: bool) -> Tensor | None:
    base = torch_tensors.viewed(tensor)
    if type(base) is not nn.Parameter or not _is_plain(tensor):
        return None
    form = _form(tensor, half)
    if (copy := held.find(tensor, form)) is not None:
        return copy

    def cast() -> Tensor | None:
        if keeps and base is tensor and is_worth_keeping(tensor):
            kept = _sealed_copy(tensor, tensor.untyped_storage(), form)
            result = (kept or _refreshed([tensor], half)[0]).tensor.detach()
        else:
            result = converted(tensor, half)
        return result if _fits(result) else None

    return held.hold(tensor, form, cast) if tensor.numel() else None


def is_worth_keeping(weight: Tensor) -> bool:
    """A bias, or a tiny matrix, is cast in less time than it takes to check a kept copy.

    A weight that is held in half is so to save memory.
    """
    is_wide_matrix = weight.ndim > 1 and weight.itemsize > 2
    return is_wide_matrix and type(size := weight.numel()) is int and not kernels.is_tiny(size)


def kept_copy(weight: Tensor) -> Tensor | None:
    """Return the kept copy that an update may write along with its weight. Then call `keep`."""
    if not (is_worth_keeping(weight) and weight.is_cpu and torch_tensors.is_ordinary(weight)):
        return None
    storage = weight.untyped_storage()
    return (
        _free_copy(weight, None)
        if _KEPT in vars(storage) and _is_sealable(weight, storage)
        else None
    )


def keep(weight: Tensor, tensor: Tensor, may_seal: bool = True) -> _Copy:
    """Note that `tensor` has a weight's present values. On the CPU, trust it until a write."""
    storage = weight.untyped_storage()
    copy = vars(storage)[_KEPT] = _Copy(weight, tensor, _form(weight, tensor.dtype))
    if may_seal and _is_sealable(weight, storage):
        torch_storage.seal(weight)
    return copy


def drop_kept_copy(weight: Tensor) -> None:
    """Free a weight's kept copy, if it has one."""
    if torch_tensors.is_ordinary(weight) and vars(storage := weight.untyped_storage()).pop(
        _KEPT, None
    ):
        torch_storage.unseal(storage)


def note_in_graph(weight: Tensor) -> None:
    """From now on, have eager code cast this weight afresh for each use."""
    if torch_tensors.is_ordinary(weight):
        drop_kept_copy(weight)
        vars(weight.untyped_storage())[_IN_GRAPH] = True


def _sealed_copy(weight: Tensor, storage: UntypedStorage, form: Any) -> _Copy | None:
    copy: _Copy | None = vars(storage).get(_KEPT)
    if copy is None or not torch_storage.is_sealed(weight):
        return None
    return copy if copy.form == form and copy.is_current(weight) else None


def _refreshed(weights: list[Tensor], half: torch.dtype) -> list[_Copy]:
    """Write the weights to their kept copies. One that a graph still holds is left to it."""
    with torch.inference_mode(False), torch.no_grad():
        found = [(weight, _free_copy(weight, half)) for weight in weights]
        targets = [kernels.new_like(w, half) if copy is None else copy for w, copy in found]
        torch_tensors.copy_all(targets, weights)
        # Sealing is not thread-safe, and threads that serve one model all come here at once.
        may_seal = threading.current_thread() is threading.main_thread()
        return [keep(w, tensor, may_seal) for w, tensor in zip(weights, targets, strict=True)]


def _free_copy(weight: Tensor, half: torch.dtype | None) -> Tensor | None:
    """Return the weight's kept copy, if it has the right form and no graph holds it."""
    copy: _Copy | None = vars(weight.untyped_storage()).get(_KEPT)
    if copy is None or copy.form != _form(weight, half or copy.tensor.dtype):
        return None
    return copy.tensor if torch_storage.tensors_on(copy.tensor.untyped_storage()) == 1 else None


def _is_sealable(weight: Tensor, storage: UntypedStorage) -> bool:
    """Tell whether only PyTorch, in this process, can write here. NumPy would do so unasked."""
    is_private = weight.is_cpu and storage.resizable() and not storage.is_shared()
    return is_private and torch_storage.tensors_on(storage) == 1


def _is_cheap_to_read(weight: Tensor, half: torch.dtype) -> bool:
    """Tell whether a parameter needs neither huge pages nor a check of its range."""
    if not _is_plain(weight):
        return False
    return not weight.is_cpu or (half is torch.bfloat16 and weight.numel() < LARGE)


def _is_plain(weight: Tensor) -> bool:
    """Tell whether writes to a weight are counted, and no tracer records the ops."""
    if (
        not torch_tensors.is_ordinary(weight)
        or weight.is_inference()
        or torch_dispatch.has_torchs_dispatch_mode()
    ):
        return False
    return weight.is_cpu or _IN_GRAPH not in vars(weight.untyped_storage()) or is_capturing()


def _form(weight: Tensor, half: torch.dtype) -> tuple[Any, ...]:
    return half, weight.dtype, weight.storage_offset(), weight.shape, weight.stride()


def _fits(copy: Tensor) -> bool:
    """Tell whether a cast stayed finite. On a GPU, asking would wait: see `_large_weights`."""
    if copy.dtype != torch.float16 or not kernels.readable(copy):
        return True
    return all(math.isfinite(end.item()) for end in copy.detach().aminmax())
