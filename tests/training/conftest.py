import pytest

import halfwise as hw

SETTINGS = [
    ("float16", "float32"),
    ("float16", "master"),
    ("bfloat16", "float32"),
    ("bfloat16", "master"),
    ("bfloat16", "stochastic"),
]


@pytest.fixture(params=SETTINGS, ids="-".join)
def policy(request):
    """Each half type, with each way to store weights."""
    dtype, weights = request.param
    return hw.Policy(dtype, weights=weights)
