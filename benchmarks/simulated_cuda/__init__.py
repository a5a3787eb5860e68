"""A CUDA device for a machine that has none, which logs the work that it is given.

Its tensors are plain ones that say they are on `cuda:0` and live in host memory. So autograd,
autocast and halfwise all take their CUDA paths. `install` lasts as long as the process does.
"""

import contextlib
import ctypes
import functools
import math
import operator
import os
import subprocess
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated_cuda import cost, libraries, memory, rules

# Whether ATen's CPU kernels give floats their values. Triton's kernels never run.
computes = False

_SOURCE = Path(__file__).with_name("device.cpp")
_FILLED = 1 << 16  # Larger floats are left as untouched pages, which take no memory.
_logs: list[list[cost.Work]] = []


def install() -> None:
    """Make `device="cuda"` work."""
    _native().install()
    _stand_in_for_the_driver()
    with warnings.catch_warnings(action="ignore"):  # A CUDA build has kernels to be replaced.
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("aten::") and _needs_a_kernel(name):
                _library().impl(name, functools.partial(_run, name), "CUDA")
        libraries.install(_library())
    torch.library.define("simulated::cudnn_rnn", "(Tensor[] inputs, *, Tensor(a!)[] out) -> ()")
    torch.library.impl("simulated::cudnn_rnn", "CUDA")(
        functools.partial(_run, "simulated::cudnn_rnn")
    )

    from halfwise.kernels._triton import launch

    launch._attempt = lambda device, launches: _log(cost.of_triton(launches, memory.sizes))


@contextlib.contextmanager
def logging() -> Iterator[list[cost.Work]]:
    """Collect the work that the device is given, by any thread."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


def _log(work: cost.Work) -> None:
    if _logs and work.launches:
        _logs[-1].append(work)


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library("aten", "IMPL")


@functools.cache
def _native() -> ctypes.CDLL:
    home = Path(torch.__file__).parent
    target = _SOURCE.parents[2] / "build" / f"simulated-cuda-{torch.__version__}.so"
    if not target.exists() or target.stat().st_mtime < _SOURCE.stat().st_mtime:
        target.parent.mkdir(exist_ok=True)
        draft = target.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", _SOURCE]
        paths = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
        subprocess.run([*command, *paths, "-lc10", "-ltorch_cpu", "-o", draft], check=True)
        draft.replace(target)
    native = ctypes.PyDLL(str(target))
    native.relabel.argtypes = ctypes.c_void_p, ctypes.c_bool
    return native


def _stand_in_for_the_driver() -> None:
    answers = {
        "_lazy_init": None,
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "current_device": 0,
        "device_count": 1,
        "get_device_capability": (9, 0),
        "get_device_properties": types.SimpleNamespace(major=9, minor=0, name="simulated"),
        "synchronize": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    torch.cuda.set_sync_debug_mode = rules.set_sync_debug_mode
    for function in memory.STATISTICS:
        setattr(torch.cuda, function.__name__, function)
    torch.cuda.device_of = lambda tensor: contextlib.nullcontext()
    torch.cuda.current_stream = lambda *_, **__: torch.accelerator.current_stream()
    Tensor.pin_memory = lambda tensor: tensor


def _needs_a_kernel(name: str) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    if has("CPU") or has("CUDA") or _op(name) in libraries.FORMULAS:
        return True
    return not has("CompositeImplicitAutograd") and not _op(name).is_view


@functools.cache
def _op(name: str) -> Any:
    path = name if "." in name else f"{name}.default"
    return operator.attrgetter(path.replace("::", "."))(torch.ops)


def _tensors(*nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _run(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op with its tensors labelled as the CPU's."""
    op = _op(name)
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        inputs = _tensors(args, kwargs)
        rules.check(op, args, kwargs, inputs)
        moved = [tensor for tensor in inputs if tensor.is_cuda]
        stays = kwargs.get("device") is None or kwargs["device"].type == "cuda"
        kwargs |= {"device": torch.device("cpu")} if kwargs.get("device") else {}
        for tensor in moved:
            _native().relabel(tensor._cdata, False)
        try:
            with torch._C._DisableAutocast():
                result = _result(op, args, kwargs, inputs)
            given = {tensor._cdata for tensor in inputs}
            made = [tensor for tensor in _tensors(result) if tensor._cdata not in given]
            if any(tensor.layout is not torch.strided for tensor in made):
                raise NotImplementedError("The simulated device has no sparse tensors.")
            moved += made if stays else []
        finally:
            for tensor in moved:
                _native().relabel(tensor._cdata, True)
        for tensor in made if stays else ():
            memory.note(tensor.untyped_storage())
        _log(cost.of_op(op, args, kwargs, made))
    return result


def _result(op: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
    run = libraries.FORMULAS.get(op, op)
    if op.__name__.startswith(("empty", "new_empty")):
        # Triton's kernels write nothing. With ones, the host reads that a step was good.
        result = run(*args, **kwargs)
        return result.fill_(1) if result.numel() < _FILLED else result
    if computes or cost.is_free(op) or op is torch.ops.aten._local_scalar_dense.default:
        return run(*args, **kwargs)
    # Indices, masks and a step's figures decide what the host does next, so they get values.
    if all(not t.is_floating_point() or t.numel() <= 4 for t in inputs) and inputs:
        return run(*args, **kwargs)
    if op._schema.is_mutable and all(each.alias_info for each in op._schema.returns):
        return (kwargs.get("out") if "out" in kwargs else args[0]) if op._schema.returns else None
    if not inputs and math.prod(args[0] if isinstance(args[0], list) else ()) < _FILLED:
        return run(*args, **kwargs)
    args, kwargs = tree_map_only(Tensor, functools.partial(_like, "meta"), (args, kwargs))
    kwargs |= {"device": torch.device("meta")} if "device" in kwargs else {}
    shapes = libraries.SHAPES.get(op, op)(*args, **kwargs)
    return tree_map_only(Tensor, functools.partial(_like, "cpu"), shapes)


def _like(device: str, tensor: Tensor) -> Tensor:
    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    is_read = result.numel() < _FILLED or not result.is_floating_point()
    return result.zero_() if device == "cpu" and is_read else result
