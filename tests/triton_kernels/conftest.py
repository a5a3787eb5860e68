"""Runs the Triton kernels on CUDA if there is one, and otherwise in Triton's interpreter.

Triton reads TRITON_INTERPRET when it is first imported, which torch may already have done. So
without that variable, test_interpreter.py runs the cases in a process of their own.
"""

import importlib.util
import os
import pathlib
import sys
import types

import numpy as np
import pytest
import torch

from halfwise import kernels
from halfwise.kernels._triton import support

# Makes tests/kernels importable. A package on PyPI has the name `kernels`.
sys.modules["cpu_cases"] = types.ModuleType("cpu_cases")
sys.modules["cpu_cases"].__path__ = [str(pathlib.Path(__file__).parents[1] / "kernels")]
_shared = importlib.import_module("cpu_cases.conftest")
assert_rounded, dtype = _shared.assert_rounded, _shared.dtype

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_TRITON = importlib.util.find_spec("triton") is not None

collect_ignore = [] if HAS_TRITON and (INTERPRETED or torch.cuda.is_available()) else ["cases"]


@pytest.fixture
def interpreter(monkeypatch):
    """Send CPU tensors to the interpreter, and make it convert to bfloat16 as a GPU does."""
    from triton.runtime import interpreter

    from halfwise.kernels.cross_entropy import gpu as cross_entropy
    from halfwise.kernels.eight_bit import gpu as eight_bit
    from halfwise.kernels.normalise import gpu as normalise
    from halfwise.kernels.norms import gpu as norms
    from halfwise.kernels.take import gpu as take
    from halfwise.kernels.update import gpu as update

    def convert(values, source, target, _):
        tensor = torch.from_numpy(values.copy())
        if source.is_bf16():
            return tensor.view(torch.bfloat16).float().numpy()
        assert target.is_bf16()
        return tensor.bfloat16().view(torch.uint16).numpy()

    def scan(self, inputs):
        """Scan whole blocks by doubling. The interpreter's own makes a call for each element."""
        assert self.axis == 0
        blocks = [tensor.handle.data.copy() for tensor in inputs]

        def tensors(shift):
            pairs = zip(blocks, inputs, strict=True)
            return [self.to_tensor(np.roll(block, shift, 0), like.dtype) for block, like in pairs]

        for power in range(len(blocks[0]).bit_length() - 1):
            reach = 1 << power
            results = self.combine_fn.fn(*tensors(reach), *tensors(0))
            for block, result in zip(blocks, results, strict=True):
                block[reach:] = result.handle.data[reach:]
        return tensors(0)

    def call(self, *args, original=interpreter.InterpretedFunction.__call__, **kwargs):
        """Skip patching the language again for our own helpers, which is most of the time."""
        if self.fn.__module__.startswith("halfwise."):
            return self.rewrite()(*args, **kwargs)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.ScanOps, "generic_scan", scan)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    monkeypatch.setattr(support, "DEVICE_TYPE", "cpu")
    # Its time goes by the number of operations, not by their size.
    monkeypatch.setattr(cross_entropy, "TILE", 32_768)
    monkeypatch.setattr(normalise, "_COLUMNS", 256)
    monkeypatch.setattr(eight_bit, "ROWS", 512)
    monkeypatch.setattr(eight_bit, "SPLITS", 2)
    monkeypatch.setattr(take, "TILE", 65_536)
    monkeypatch.setattr(take, "WIDEST", 1024)
    for module in (norms, update):
        monkeypatch.setattr(module, "BLOCK", 16_384)
        monkeypatch.setattr(module, "CHUNK", 32_768)
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def launches(request, monkeypatch):
    """Make new tensors where Triton serves them, and return the names of the kernels launched."""
    if collect_ignore:
        pytest.skip("needs Triton, and a GPU or TRITON_INTERPRET=1")
    from halfwise.kernels._triton import launch

    def load(each, original=launch._load):
        names.append(each.kernel.__name__)
        return original(each)

    names = []
    monkeypatch.setattr(launch, "_load", load)
    monkeypatch.delenv("HALFWISE_KERNELS", raising=False)
    if INTERPRETED:
        request.getfixturevalue("interpreter")
    torch.set_default_device(None if INTERPRETED else "cuda")
    yield names
    torch.set_default_device(None)


@pytest.fixture
def any_kernels(launches):
    """Stands in for the fixture of tests/kernels, for inputs that may fall back."""
    return "triton"


@pytest.fixture
def backend(launches):
    """Stands in for the fixture of tests/kernels, and checks that Triton ran."""
    before = kernels.native_calls()
    yield "triton"
    assert launches
    assert not INTERPRETED or kernels.native_calls() == before
