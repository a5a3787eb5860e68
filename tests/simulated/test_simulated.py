import os
import pathlib
import subprocess
import sys

import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real device is tested instead")
def test_the_cases_pass_on_a_simulated_cuda_device():
    """The simulation cannot be undone, so it gets a process of its own."""
    pytest.importorskip("triton")
    here = pathlib.Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    paths = [str(here.parents[1] / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run(
        [*command, here / "cases.py"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
