"""PyTorch's own op database: under a policy, types, values and gradients match float64's."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PRODUCT_FIRST = "The database's wrapper makes the input with a matrix product, which runs in half."
NO_SUM = "A product that sums nothing follows its inputs, since half would gain nothing."
HALF_SUM = "It asks for a half sum, which an integer count or an epsilon then makes float32."
# By the op and the check that it fails.
EXCEPTIONS = {
    "addbmm_ runs": "Stock resizes a target that is too small. One that we widen keeps its shape.",
    "bmm.triton_optimized type": NO_SUM,
    "einsum type": NO_SUM,
    "clamp type": "A bound is an integer tensor, which half may not hold.",
    **dict.fromkeys(["masked.mean value", "masked.normalize value"], HALF_SUM),
    "_softmax_backward_data type": "An argument names the result's type.",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu type": "Its log-sum is float32.",
    "nn.functional.linear_cross_entropy value": "The float32 loss comes from half logits.",
    "inner gradient": "A scalar's gradient is a sum of rounded products, which cancel here.",
    "masked.normalize gradient": "One true element is beyond float16, and spoils its row.",
    **dict.fromkeys(["svd_lowrank value", "svd_lowrank gradient"], PRODUCT_FIRST),
    **dict.fromkeys(["pca_lowrank value", "pca_lowrank gradient"], PRODUCT_FIRST),
    **dict.fromkeys(["linalg.pinv.singular value", "linalg.pinv.singular gradient"], PRODUCT_FIRST),
}


def test_every_op_matches_float64_in_every_mix_of_types_and_float32_keeps_its_bits(device):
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
    assert sum(report["compared"] for report in reports) > 550
    failures = {op: why for report in reports for op, why in report["failures"].items()}
    assert {op: why for op, why in failures.items() if op not in EXCEPTIONS} == {}
