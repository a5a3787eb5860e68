import os
import pathlib
import subprocess
import sys

import pytest
import torch


@pytest.mark.skipif(
    torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1",
    reason="the cases run in this process",
)
def test_the_cases_pass_in_the_interpreter():
    pytest.importorskip("triton")
    cases = pathlib.Path(__file__).parent / "cases"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", cases]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
