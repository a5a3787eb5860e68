"""Converting at scale: time against node count and depth, and memory against file size.

Usage: python benchmarks/conversion_scale.py [scaling] [searching] [exporting] [memory]

It writes about 5 GB to the temporary folder. Reading memory needs Linux.
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import halfwise as hw

MOST_GROWTH, MOST_MEMORY = 2.0, 1.5
MOST_SEARCH_GROWTH, MOST_EXPORT_SECONDS = 12, 60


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


class Block(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def search_seconds(depth: int, as_onnx: bool) -> float:
    """Time a conversion at half the error that the model has without a search."""
    torch.manual_seed(0)
    model, x = nn.Sequential(*(Block() for _ in range(depth))).eval(), torch.randn(4, 16, 64)
    if as_onnx:
        torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
        model = onnx.load_from_string(file.getvalue())
    tolerance = hw.convert(model, [(x,)], progress=False).error / 2
    start = time.perf_counter()
    hw.convert(model, [(x,)], tolerance=tolerance, progress=False)
    return time.perf_counter() - start


def searching() -> bool:
    print("\n| model | blocks | seconds | ten times as deep | growth |\n" + "|---" * 5 + "|")
    passed = True
    for as_onnx in False, True:
        for depth in 3, 10:
            few, many = (search_seconds(blocks, as_onnx) for blocks in (depth, 10 * depth))
            passed &= many <= MOST_SEARCH_GROWTH * few
            name = "ONNX" if as_onnx else "module"
            print(f"| {name} | {depth} | {few:.1f} | {many:.1f} | {many / few:.1f}x |", flush=True)
    return passed


def exporting() -> bool:
    """Swin's padding and windows make long formulas of a dynamic height and width."""
    from transformers import Swinv2Config, Swinv2Model

    sizes = {"image_size": 32, "patch_size": 2, "embed_dim": 16, "window_size": 4}
    model = Swinv2Model(Swinv2Config(depths=[2, 2], num_heads=[2, 2], **sizes)).eval()
    start = time.perf_counter()
    result = hw.convert(model, [(torch.randn(2, 3, 32, 32),)], progress=False)
    seconds = time.perf_counter() - start
    print(f"\nA small Swinv2 converts in {seconds:.0f} s.", *result.notes, flush=True)
    return seconds <= MOST_EXPORT_SECONDS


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
    parts = {part.__name__: part for part in (scaling, searching, exporting, memory)}
    results = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(results))
