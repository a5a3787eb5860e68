"""Undoing what a pass did to a model's buffers, and nothing that was done to them since."""

import collections
import itertools
import math
import weakref
from collections.abc import Iterable, MutableMapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from halfwise._compat import torch_modules, torch_tensors
from halfwise._compat.torch_distributed import local
from halfwise._core import is_capturing, refuse_capture
from halfwise.kernels import verdict
from halfwise.ops import FLOATS

# From this many elements on, the passes of a batch share one copy of a buffer.
_LARGE = 1 << 16
_WIDE = FLOATS | {torch.int64, torch.complex64, torch.complex128}
_NARROW = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32}
_BITS = {torch.float32: torch.int32, torch.int64: torch.int64}
_ORDER = itertools.count()

# For each buffer, by id: its version as far back as the undoing has got, if all was ours.
Versions = dict[int, int | None]


class _Kind(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    is_large: bool
    is_norm: bool
    is_training: bool
    apart: int = 0


class Change(Protocol):
    order: int

    def undo(self, keeps: Tensor | bool, versions: Versions) -> None: ...


def next_in_order() -> int:
    return next(_ORDER)


@torch.no_grad()
def undo(changes: Iterable[Change], keeps: Tensor | bool = False) -> None:
    """Undo the changes, latest first, unless `keeps`. That may be a flag on a device."""
    if keeps is not True:
        versions: Versions = {}
        for change in sorted(set(changes), key=lambda change: -change.order):
            change.undo(keeps, versions)


def known(flag: Tensor) -> Tensor | bool:
    """Return a flag as a bool where that costs no wait: in host memory."""
    return bool(flag.tolist()) if flag.is_cpu else flag


class Recording:
    """Watches the buffers of some modules, from now until `finish`."""

    def __init__(
        self, modules: Iterable[nn.Module], shared: MutableMapping[int, "_Values"]
    ) -> None:
        self._shared = shared
        self._unborn: list[nn.Module] = []
        self._others: list[weakref.ref[nn.Module]] = []
        # Buffers by type, device, size and use, and then by id.
        self._groups: dict[_Kind, dict[int, Tensor]] = {}
        norms: dict[tuple[Any, Any], dict[int, Tensor]] = collections.defaultdict(dict)
        for module in modules:
            if not (buffers := _statistics_of(module)):
                continue
            is_norm = isinstance(module, torch_modules.NormBase)
            if not is_norm:
                self._others.append(weakref.ref(module))
            for buffer in buffers if module.training or not is_norm else ():
                if is_norm and type(buffer) is Tensor and buffer.is_contiguous():
                    norms[buffer.dtype, buffer.device][id(buffer)] = buffer
                    continue
                if type(buffer) not in (Tensor, nn.Parameter):
                    if is_norm and isinstance(buffer, nn.UninitializedBuffer):
                        self._unborn.append(module)
                    if type(buffer := local(buffer)) is not Tensor:
                        continue
                if kind := _kind(buffer, is_norm, module.training):
                    self._groups.setdefault(kind, {})[id(buffer)] = buffer
        for (dtype, device), group in norms.items():
            self._groups.setdefault(_Kind(dtype, device, False, True, True), {}).update(group)
        self.start()

    def start(self) -> None:
        """Begin, or begin again after `finish`."""
        self._bindings = [
            _Bindings(module) for other in self._others if (module := other()) is not None
        ]
        self._small, self._large = {}, []
        for kind, group in self._groups.items():
            if kind.is_large:
                self._large += [_shared_copy(buffer, self._shared) for buffer in group.values()]
            else:
                self._small[kind] = _Values([*group.values()])

    def finish(self, is_compiled: bool = False) -> list[Change]:
        """Return what has changed. A pass that made a statistic NaN or infinite is undone now."""
        changes: list[Any] = [b for b in self._bindings if b.finish(is_compiled)]
        is_sound: Any = True
        for module in dict.fromkeys(self._unborn):
            if not any(map(nn.parameter.is_lazy, module.buffers(recurse=False))):
                self._small |= _as_new(module)
        for kind, values in self._small.items():
            changes += values.finish()
            if not kind.is_norm and values.are_unchanged():  # Most other buffers are constants.
                continue
            changes.append(values)
            if kind.dtype.is_floating_point and kind.is_training and values.tensors:
                is_sound = _both(is_sound, values.stayed_finite(kind.is_norm))
        if is_sound is not True:
            for values in self._small.values():
                values.revert(is_sound)
        for values in self._large:
            values.versions_after = torch_tensors.versions(values.tensors)
        changes += self._large
        self._small, self._large, self._bindings, self._unborn = {}, [], [], []
        return changes


class _Values:
    """The values of some buffers of one type, before and after a pass, end to end."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.order, self.tensors = next_in_order(), tensors
        self.shapes = [tensor.shape for tensor in tensors]
        self.versions_before = self.versions_after = torch_tensors.versions(tensors)
        self.before = torch_tensors.joined(tensors)
        self.after: Tensor | None = None

    def finish(self) -> list[Change]:
        """Note the values now. Buffers that have been resized are returned as changes apart."""
        resized: list[Change] = []
        self.order = next_in_order()  # A pass is undone before those that ran inside it.
        if [tensor.shape for tensor in self.tensors] != self.shapes:
            rows = [*zip(self.tensors, self._split(self.before), self.versions_before, strict=True)]
            resized += [_Resized(t, old, self.order) for t, old, _ in rows if t.shape != old.shape]
            rows = [row for row in rows if row[0].shape == row[1].shape]
            self.tensors, self.versions_before = [r[0] for r in rows], [r[2] for r in rows]
            self.shapes = [tensor.shape for tensor in self.tensors]
            self.before = torch_tensors.joined([row[1] for row in rows]) if rows else self.before
        if self.tensors:
            self.after = torch_tensors.joined(self.tensors)
        self.versions_after = torch_tensors.versions(self.tensors)
        return resized

    def are_unchanged(self) -> bool:
        """Tell whether the pass left them as they were, if asking costs no wait."""
        is_known = self.after is not None and self.after.is_cpu
        is_unwritten = is_known and self.versions_before == self.versions_after
        return is_unwritten and torch.equal(self.before, self.after)  # type: ignore[arg-type]

    def stayed_finite(self, is_norm: bool) -> Tensor | bool:
        assert self.after is not None
        if (
            self.after.is_cpu
            and self.after.dtype == torch.float32
            and math.isfinite(self.after.sum())
        ):
            return True
        if is_norm and (flag := verdict.stayed_finite(self.before, self.after)) is not None:
            return flag
        # Elsewhere than in a norm, minus infinity may be a mask.
        is_fine = (self.after.abs() if is_norm else self.after) < torch.inf
        return known((is_fine >= (self.before.abs() < torch.inf)).all())

    def revert(self, keeps: Tensor | bool) -> None:
        """Go back to the values before, as the pass ends."""
        if self.after is not None:
            self.after = torch.where(_on(keeps, self.before), self.after, self.before)
            self._write(self.after, [True] * len(self.tensors))

    def undo(self, keeps: Tensor | bool, versions: Versions) -> None:
        are_ours = []
        for row in zip(self.tensors, self.versions_before, self.versions_after, strict=True):
            tensor, before, after = row
            reached = versions.get(id(tensor), torch_tensors.version(tensor))
            are_ours.append(reached == after)
            if reached is not None and reached >= after:
                versions[id(tensor)] = before if are_ours[-1] else None
        forms = [(shape, self.before.device) for shape in self.shapes]
        if any(are_ours) and [(t.shape, t.device) for t in self.tensors] == forms:
            now = torch_tensors.joined(self.tensors)
            keeps = _on(keeps, now)
            if self.after is None:
                self._write(torch.where(keeps, now, self.before), are_ours)
            else:
                self._write(_restored(now, self.before, self.after, keeps), are_ours)

    def _write(self, values: Tensor, are_chosen: list[bool]) -> None:
        # Not a change for autograd to object to: a graph may still hold these buffers.
        targets = [tensor.data for tensor in itertools.compress(self.tensors, are_chosen)]
        with torch.inference_mode(any(map(Tensor.is_inference, targets))):
            torch_tensors.copy_all(targets, [*itertools.compress(self._split(values), are_chosen)])

    def _split(self, values: Tensor) -> list[Tensor]:
        parts = values.split([shape.numel() for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]


class _Resized:
    """A buffer that a pass gave another shape, as a quantiser's observer does."""

    def __init__(self, tensor: Tensor, before: Tensor, order: int) -> None:
        self.order, self._tensor, self._before = order, tensor, before

    def undo(self, keeps: Tensor | bool, versions: Versions) -> None:
        refuse_capture("the forward pass resizes a buffer", "Run it eagerly until the size is set.")
        if not keeps:
            self._tensor.data = self._before.clone()


class _Bindings:
    """Which tensors a module's buffers are: a pass may replace one, and not write to it."""

    def __init__(self, module: nn.Module) -> None:
        self.order, self._module = next_in_order(), weakref.ref(module)
        self._before = _bound(module)
        self._after: tuple[dict[str, Any], ...] | None = None

    def finish(self, is_compiled: bool) -> bool:
        """Tell whether a buffer was replaced. Compiled code does that after its graph has run."""
        module = self._module()
        if module is None or is_compiled:
            return module is not None
        self._after = _bound(module)
        return _differ(self._before[0], self._after[0])

    def undo(self, keeps: Tensor | bool, versions: Versions) -> None:
        module = self._module()
        if module is None or not _differ(self._before[0], torch_modules.buffers_of(module)):
            return
        if not is_capturing() and keeps:
            return
        # A cache's length, or a statistic's count, goes back with it.
        places = torch_modules.buffers_of(module), vars(module)
        for place, before, after in zip(places, self._before, self._after or places, strict=True):
            for name in before.keys() & place.keys():
                if place[name] is after.get(name):
                    place[name] = before[name]
        refuse_capture(
            f"{type(module).__name__} replaces a buffer, and replays would read the old one",
            "Write to the buffer in place, as with copy_.",
        )


def _statistics_of(module: nn.Module) -> list[Any]:
    """Return its buffers. A layer of the user's may keep a statistic in a frozen parameter too."""
    found: list[Any] = [*torch_modules.buffers_of(module).values()]
    if module.training and not type(module).__module__.startswith("torch."):
        for weight in torch_modules.parameters_of(module).values():
            if (
                type(weight) is nn.Parameter
                and not weight.requires_grad
                and weight.numel() < _LARGE
            ):
                found.append(weight)
    return found


def _bound(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    numbers = {k: v for k, v in vars(module).items() if type(v) in (int, float, type(None))}
    return dict(torch_modules.buffers_of(module)), numbers


def _differ(before: dict[str, Any], after: dict[str, Any]) -> bool:
    return any(after.get(name) is not tensor for name, tensor in before.items())


def _kind(buffer: Tensor, is_norm: bool, is_training: bool) -> _Kind | None:
    """Large buffers of bytes, booleans and short integers are packed weights or masks."""
    if buffer.layout is not torch.strided or buffer.is_nested or 0 in buffer.stride():
        return None
    dtype, is_large = buffer.dtype, buffer.numel() >= _LARGE and not is_norm
    is_kept = dtype in _WIDE or (dtype in _NARROW and not is_large)
    return _Kind(dtype, buffer.device, is_large, is_norm, is_training) if is_kept else None


def _shared_copy(buffer: Tensor, shared: MutableMapping[int, _Values]) -> _Values:
    # A graph must make its own copy on each replay, and that copy is of no use outside it.
    key = -id(buffer) if is_capturing() else id(buffer)
    values = shared.get(key)
    if values is None or values.versions_after != [torch_tensors.version(buffer)]:
        values = shared[key] = _Values([buffer])
    return values


def _as_new(norm: nn.Module) -> dict[_Kind, _Values]:
    """Return the values that a lazy norm had when it was made, partway through the pass."""
    found = {}
    for name, buffer in norm.named_buffers(recurse=False):
        kind = _Kind(buffer.dtype, buffer.device, False, True, norm.training, id(buffer))
        found[kind] = _Values([buffer])
        found[kind].before.fill_(name == "running_var")
    return found


def _restored(now: Tensor, before: Tensor, after: Tensor, keeps: Tensor) -> Tensor:
    """Go back to `before` unless `keeps`. A write through `.data` shows only in the values."""
    if now.dtype == before.dtype and (bits := _BITS.get(now.dtype)):
        values = verdict.restored(now.view(bits), before.view(bits), after.view(bits), keeps)
        if values is not None:
            return values.view(now.dtype)
    return torch.where(keeps | ((now != after) & ~(now.isnan() & after.isnan())), now, before)


def _on(flag: Tensor | bool, like: Tensor) -> Tensor:
    return (
        flag.to(like.device)
        if isinstance(flag, Tensor)
        else like.new_full((), flag, dtype=torch.bool)
    )


def _both(first: Tensor | bool, second: Tensor | bool) -> Tensor | bool:
    if first is True:
        return second
    are_tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    return first & (second.to(first.device) if are_tensors else second)  # type: ignore[union-attr]
