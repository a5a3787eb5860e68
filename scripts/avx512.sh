#!/usr/bin/env bash
# Runs tests/kernels on the AVX-512 sources, on an x86-64 processor that has only AVX2.
# The intrinsics are replaced by tests/kernels/emulated_avx512.h. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}

scripts/build_module.sh build/avx512 -DHALFWISE_EMULATE_AVX512=ON \
  -DCMAKE_CXX_FLAGS_RELEASE=-O1

# If these objects defined a symbol outside their namespace, the linker could pick that copy for
# code that must run on any processor.
for target in avx2 avx512; do
  symbols=$(nm --demangle --extern-only --defined-only \
    build/avx512/CMakeFiles/$target.dir/csrc/kernels/*.o)
  if grep -E ' [TW] ' <<<"$symbols" | grep -v "halfwise::$target::"; then
    echo "The functions above are built for $target but lie outside its namespace." >&2
    exit 1
  fi
done

"$python" scripts/test_module.py build/avx512 -q -k avx512 "$@"
