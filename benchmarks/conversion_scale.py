"""Converting at scale: time against node count, and memory against file size.

Usage: python benchmarks/conversion_scale.py

It writes about 5 GB to the temporary folder. Reading memory needs Linux.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import halfwise as hw

MOST_GROWTH, MOST_MEMORY = 2.0, 1.5


def assembled(nodes: list, weights: list, width: int) -> onnx.ModelProto:
    names = "v0", nodes[-1].output[0]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width]) for name in names)
    graph = helper.make_graph(nodes, "graph", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def tangle(count: int) -> onnx.ModelProto:
    """Most nodes may go either way, and each `Add` reaches back, so the cut is one problem."""
    random, nodes = np.random.default_rng(0), []
    for index in range(count):
        op = random.choice(["MatMul", "Log", "Relu", "Add"], p=[0.1, 0.05, 0.35, 0.5])
        others = {"MatMul": ["w"], "Add": [f"v{max(index - random.integers(1, 30), 0)}"]}
        nodes.append(helper.make_node(op, [f"v{index}", *others.get(op, [])], [f"v{index + 1}"]))
    return assembled(nodes, [numpy_helper.from_array(np.eye(16, dtype=np.float32), "w")], 16)


def scaling() -> bool:
    print("| nodes | seconds | for each node |\n|---|---|---|")
    # Without examples, a node is half only if the policy asks.
    policy = hw.Policy("float16", ops={"MatMul": "half", "Add": "follow", "Relu": "follow"})
    hw.convert(tangle(100), policy=policy)
    each = []
    for count in 1_000, 10_000, 100_000:
        model, start = tangle(count), time.perf_counter()
        hw.convert(model, policy=policy, progress=False)
        each.append((time.perf_counter() - start) / count)
        print(f"| {count:,} | {each[-1] * count:.2f} | {each[-1] * 1e6:.0f} µs |", flush=True)
    return each[-1] <= MOST_GROWTH * each[0]


def write_large(folder: Path, layers: int, width: int) -> int:
    random, nodes, weights = np.random.default_rng(0), [], []
    with (folder / "weights").open("wb") as file:
        for index in range(layers):
            weight = TensorProto(name=f"w{index}", dims=[width, width], data_type=TensorProto.FLOAT)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": "weights", "offset": file.tell(), "length": 4 * width**2}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            for _ in range(width):
                file.write(random.standard_normal(width, np.float32) * width**-0.5)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"v{index}", weight.name], [f"v{index + 1}"]))
        size = file.tell()
    (folder / "large.onnx").write_bytes(assembled(nodes, weights, width).SerializeToString())
    np.savez(folder / "examples.npz", v0=random.standard_normal((4, width), np.float32))
    return size


def resident(pid: int) -> int:
    """Return the bytes that a process and its children hold, mapped files included."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(resident(int(child)) for child in children)


def memory() -> bool:
    print(
        "\n| model | examples | seconds | peak memory | over the model's size |\n"
        + "|---" * 5
        + "|"
    )
    passed = True
    for layers, width in (34, 4096), (1, 23_800):
        with tempfile.TemporaryDirectory() as folder:
            size = write_large(Path(folder), layers, width)
            for examples in [], ["--examples", "examples.npz"]:
                command = [
                    sys.executable,
                    "-m",
                    "halfwise",
                    "convert",
                    "large.onnx",
                    "-o",
                    "out.onnx",
                ]
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                process = subprocess.Popen([*command, *examples], cwd=folder, **quiet)
                start, peak = time.perf_counter(), 0
                while process.poll() is None:
                    peak = max(peak, resident(process.pid))
                    time.sleep(0.005)
                is_met = not process.returncode and peak <= MOST_MEMORY * size
                passed &= is_met
                print(
                    f"| {size / 1e9:.2f} GB in {layers} | {'yes' if examples else 'no'} "
                    f"| {time.perf_counter() - start:.0f} | {peak / 1e9:.2f} GB "
                    f"| {peak / size:.2f}x{'' if is_met else ' MISSED'} |",
                    flush=True,
                )
    return passed


if __name__ == "__main__":
    sys.exit(not all([scaling(), memory()]))
