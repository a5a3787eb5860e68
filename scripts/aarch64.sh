#!/usr/bin/env bash
# Builds the kernels for aarch64, runs them under QEMU, and compares the results with this
# machine's portable kernels. On Debian it needs g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}

for tool in aarch64-linux-gnu-g++ qemu-aarch64; do
  command -v "$tool" >/dev/null || { echo "$0 needs $tool." >&2; exit 1; }
done

build() {
  cmake -S . -B "$@" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DHALFWISE_SAMPLE=ON
  cmake --build "$1" --parallel "$(getconf _NPROCESSORS_ONLN)"
}

build build/aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
build build/host
qemu-aarch64 -L "${QEMU_LD_PREFIX:-/usr/aarch64-linux-gnu}" build/aarch64/sample >build/aarch64/sample.txt
build/host/sample >build/host/sample.txt
"$python" scripts/compare_samples.py build/host/sample.txt build/aarch64/sample.txt
