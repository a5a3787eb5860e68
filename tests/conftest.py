"""Fixtures for every test."""

import gc

import pytest
import torch

from halfwise._compat import torch_dispatch
from halfwise.kernels import _dispatch

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
# Comparisons with float64 need float32 to be float32.
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True, scope="module")
def _cheap_collections():
    # Trainers and tests collect garbage often, and would walk every imported library each time.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or extension modules report leaks at exit.


@pytest.fixture(autouse=True)
def _clean_start(monkeypatch, request):
    # Most tests use tiny tensors, and would otherwise test PyTorch's ops in place of ours.
    if not request.node.get_closest_marker("tiny"):
        monkeypatch.setattr(_dispatch, "_TINY", 0)
    torch.manual_seed(0)
    for name in ("HALFWISE_ACCUMULATE", "HALFWISE_CPU_PRODUCTS"):
        monkeypatch.delenv(name, raising=False)
    yield
    assert not torch_dispatch.function_modes(), "A mode that is left on would change later tests."


@pytest.fixture(params=DEVICES)
def device(request):
    """Run on each device that the machine has, and make new tensors there."""
    torch.set_default_device(None if request.param == "cpu" else request.param)
    yield request.param
    torch.set_default_device(None)


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def half(request):
    return request.param
