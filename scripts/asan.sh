#!/usr/bin/env bash
# Runs tests/kernels under AddressSanitizer and UndefinedBehaviorSanitizer. Needs GCC on Linux.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}

scripts/build_module.sh build/asan -DCMAKE_CXX_COMPILER=g++ -DCMAKE_BUILD_TYPE=RelWithDebInfo \
  -DCMAKE_CXX_FLAGS_RELWITHDEBINFO="-O1 -g1" \
  -DCMAKE_CXX_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all"

# Python is not built with the sanitizer, so its runtime is loaded first, with libstdc++ for the
# exceptions that it intercepts. Python leaks by design. Capturing descriptors would lose a report.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
  "$python" scripts/test_module.py build/asan -q --capture=sys "$@"
