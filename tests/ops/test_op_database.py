"""PyTorch's own op database: what runs in float32 runs under a policy, forward and backward."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EXCEPTIONS = {
    "addbmm_": "Stock resizes a target that is too small. A target that we widen keeps its shape.",
}


def test_every_op_runs_in_every_mix_of_types_and_float32_keeps_its_bits(device):
    # A GPU compiles hundreds of kernels on first use, so the work is shared out.
    parts = 1 if device == "cpu" else min(12, os.cpu_count())

    def report(part):
        script = Path(__file__).with_name("op_database.py")
        command = [sys.executable, script, device, "4", str(part), str(parts)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout[done.stdout.rindex('{\n "ran"') :])

    with ThreadPoolExecutor(parts) as pool:
        reports = list(pool.map(report, range(parts)))
    assert sum(report["ran"] for report in reports) > 600
    failures = {op: why for report in reports for op, why in report["failures"].items()}
    assert {op: why for op, why in failures.items() if op not in EXCEPTIONS} == {}
