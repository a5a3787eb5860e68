"""Fails unless the installed halfwise has its kernels, and on Linux shares torch's OpenMP."""

import sys
from pathlib import Path

import torch

from halfwise import kernels
from halfwise.kernels._dispatch import binary


def main() -> None:
    if error := kernels.load_error():
        sys.exit(f"The compiled kernels did not load: {error}")
    if sys.platform == "linux":
        if not binary.has_threads():
            sys.exit("The kernels were built without OpenMP.")
        mapped = Path("/proc/self/maps").read_text().splitlines()
        copies = {line.split(maxsplit=5)[-1] for line in mapped if "/libgomp" in line}
        if len(copies) != 1:
            sys.exit(f"Expected torch's OpenMP runtime and no other, but found {sorted(copies)}.")
    print(f"{binary.__file__} runs {kernels.active()} beside PyTorch {torch.__version__}.")


if __name__ == "__main__":
    main()
