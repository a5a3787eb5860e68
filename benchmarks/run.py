"""The CPU's kernels and steps, as one table. Run it with nothing else running."""

import itertools

import layers
import steps
import torch
import training_kernels
from timing import show

import halfwise.kernels

if __name__ == "__main__":
    setting = f"{halfwise.kernels.active()} kernels, {torch.get_num_threads()} threads"
    print(f"PyTorch {torch.__version__}, {setting}. A ratio is the peer's cost over ours.\n")
    show(itertools.chain(training_kernels.rows(), layers.rows(), steps.rows()))
