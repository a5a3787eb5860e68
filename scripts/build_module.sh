#!/usr/bin/env bash
# Builds the extension module into a directory, leaving the installed one alone.
# Usage: scripts/build_module.sh DIRECTORY [CMAKE_OPTION...]
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
directory=$1
shift

cmake -S . -B "$directory" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')" \
  -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)" "$@"
cmake --build "$directory" --parallel "$(getconf _NPROCESSORS_ONLN)"
