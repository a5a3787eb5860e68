"""Runs tests/kernels against a module built by build_module.sh.

Usage: python scripts/test_module.py DIRECTORY [PYTEST_OPTION...]
"""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch  # noqa: F401  (First, so that the module shares its OpenMP runtime.)

NAME = "halfwise.kernels._native"


def main(directory: str, *options: str) -> int:
    (path,) = Path(directory).glob("_native*.so")
    spec = importlib.util.spec_from_file_location(NAME, path)
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NAME])

    from halfwise.kernels import _dispatch

    print(f"Testing {_dispatch.binary.__file__}: {', '.join(_dispatch.instruction_sets())}")
    return pytest.main(["tests/kernels", *options])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
