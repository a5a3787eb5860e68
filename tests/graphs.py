"""CUDA graphs on a GPU, and a likeness of them on the CPU.

The likeness keeps the rules that matter. A capture changes no value and may read none. A replay
runs the recorded ops and Triton launches on the same memory, and nothing of halfwise. It fails if
some of that memory has been freed.
"""

import contextlib
import functools
import types
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_underway = []


def mapped(kind, change, value):
    """Change each value of this kind. PyTorch's pytrees would take most of a test's time."""
    if type(value) in (list, tuple):
        return type(value)([mapped(kind, change, each) for each in value])
    if type(value) is dict:
        return {key: mapped(kind, change, each) for key, each in value.items()}
    return change(value) if isinstance(value, kind) else value


def tensors_in(value):
    found = []
    mapped(torch.Tensor, found.append, value)
    return found


class Place:
    """Where a tensor's elements were. This does not keep them alive."""

    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        assert self.storage() is not None, "The graph uses memory that has been freed."
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class SimulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self._own, self._saved = [], set(), weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def capture(self):
        _underway.append(self)
        try:
            with torch.random.fork_rng([]), self:
                yield
        finally:
            _underway.pop()
            for storage, values in self._saved.items():
                storage.copy_(values)
            for storage in filter(torch.UntypedStorage.resizable, self._own):
                storage.fill_(255)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        is_lookup = func is torch.ops.aten.index.Tensor and all(
            t.dtype != torch.bool for t in tensors
        )
        assert is_lookup or _READS.isdisjoint(func.tags), f"{func} reads from the device."
        assert func is not torch.ops.aten.lift_fresh.default, "This copies from pageable memory."
        with torch._C.DisableTorchFunction():
            arguments = self._places((args, kwargs))
            result = func(*args, **kwargs)
            made = {
                place: tensor
                for place, tensor in enumerate(tensors_in(result))
                if not tensor.is_meta
                and not any(tensor.untyped_storage() is t.untyped_storage() for t in tensors)
            }
            self._own.update(tensor.untyped_storage() for tensor in made.values())
            if made or func._schema.is_mutable:
                self.calls.append((func, arguments, self._places(made)))
        return result

    def launch(self, start):
        """Record a Triton launch."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            self.calls.append((start.func, self._places((start.args, {})), {}))

    def _places(self, values):
        def place(tensor):
            storage = tensor.untyped_storage()
            if not storage.resizable():  # A table of addresses, which a GPU has in pinned memory.
                self._own.add(storage)
            elif storage not in self._own and storage not in self._saved:
                self._saved[storage] = storage.clone()
            return Place(tensor)

        return mapped(torch.Tensor, place, values)

    def replay(self):
        with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            for func, arguments, made in self.calls:
                args, kwargs = mapped(Place, Place.tensor, arguments)
                results = tensors_in(func(*args, **kwargs))
                for number, place in made.items():
                    place.storage().copy_(results[number].untyped_storage())


class CudaGraph(torch.cuda.CUDAGraph):
    def capture(self):
        return torch.cuda.graph(self)


class _Event:
    """The host is always ahead of this device, so nothing has arrived until it is waited for."""

    has_happened = False

    def query(self):
        assert not _underway, "An event may not be queried during a capture."
        return self.has_happened

    def synchronize(self):
        assert not _underway, "An event may not be waited for during a capture."
        self.has_happened = True


def simulate_gpu(monkeypatch):
    """Have CPU tensors pass for a GPU's. Return the class of graphs."""

    def tolist(tensor, original=torch.Tensor.tolist):
        assert not _underway, "tolist reads from the device."
        return original(tensor)

    stream = types.SimpleNamespace(record_event=_Event, is_capturing=lambda: bool(_underway))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "tolist", tolist)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda *_: stream)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(_underway))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", stream.is_capturing)
    return SimulatedGraph


def record_launches(monkeypatch):
    """Have simulated graphs take in what Triton's interpreter would run."""
    from halfwise.kernels import _tensors
    from halfwise.kernels._triton import launch

    def load(each, original=launch._load):
        start = original(each)
        return functools.partial(_underway[-1].launch, start) if _underway else start

    monkeypatch.setattr(launch, "_load", load)
    monkeypatch.setattr(_tensors, "_is_cpu", lambda _: True)


@contextlib.contextmanager
def side_stream():
    """Warm up away from the default stream, as PyTorch asks."""
    if torch.get_default_device().type != "cuda":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


@contextlib.contextmanager
def no_waiting():
    """Make it an error for the host to wait for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
