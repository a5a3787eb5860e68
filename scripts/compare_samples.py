"""Compares two outputs of tests/kernels/sample.cpp.

Usage: python scripts/compare_samples.py FILE FILE
"""

import struct
import sys
from pathlib import Path

# The bits of a type's magnitude, and those of infinity. Anything above that is a NaN.
FORMATS = {
    "float32": (0x7FFFFFFF, 0x7F800000),
    "float16": (0x7FFF, 0x7C00),
    "bfloat16": (0x7FFF, 0x7F80),
}
# These fuse multiplications and additions only where the hardware can. The others are exact.
INEXACT = ("cross_entropy", "norm", "layer")
# A layer's terms are near 1, and leave their float32 errors behind where they cancel.
LAYER_ERROR = 4e-6


def value(dtype: str, bits: int) -> float:
    if dtype == "float16":
        return struct.unpack("<e", bits.to_bytes(2, "little"))[0]
    return struct.unpack("<f", (bits << 16 * (dtype == "bfloat16")).to_bytes(4, "little"))[0]


def agree(first: str, second: str) -> bool:
    (kernel, dtype, a), (*other, b) = first.split(), second.split()
    magnitude, infinity = FORMATS[dtype]
    if [kernel, dtype] != other:
        return False
    if min(int(a) & magnitude, int(b) & magnitude) > infinity:
        return True
    if kernel == "layer" and abs(value(dtype, int(a)) - value(dtype, int(b))) <= LAYER_ERROR:
        return True
    units = 0 if kernel not in INEXACT else 8 if dtype == "float32" else 1
    return abs(int(a) - int(b)) <= units


def main(*paths: str) -> None:
    pairs = list(zip(*(Path(path).read_text().splitlines() for path in paths), strict=True))
    bad = [pair for pair in pairs if not agree(*pair)]
    if bad or not pairs:
        sys.exit(f"{len(bad)} of {len(pairs)} values differ: {bad[:5]}")
    print(f"All {len(pairs)} values agree.")


if __name__ == "__main__":
    main(*sys.argv[1:])
