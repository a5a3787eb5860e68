"""Fixtures for the tests of the CPU's fast paths."""

import pytest

from halfwise import kernels


@pytest.fixture
def fast_paths(monkeypatch):
    """Act as a CPU with half arithmetic, on which every fast path is taken."""
    if kernels.active() == "reference":
        pytest.skip("needs the compiled kernels")
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", "stock")
