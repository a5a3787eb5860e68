"""PyTorch's own op database: what runs in float32 runs under a policy, forward and backward."""

import json
import subprocess
import sys
from pathlib import Path

EXCEPTIONS = {
    "addbmm_": "Stock resizes a target that is too small. A target that we widen keeps its shape.",
}


def test_every_op_runs_in_every_mix_of_types_and_float32_keeps_its_bits(device):
    script = Path(__file__).with_name("op_database.py")
    done = subprocess.run([sys.executable, script, device], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout[done.stdout.rindex('{\n "ran"') :])
    assert report["ran"] > 600
    assert {op: why for op, why in report["failures"].items() if op not in EXCEPTIONS} == {}
