#!/usr/bin/env bash
# Checks that the AVX2 and AVX-512 objects define no function outside their namespace. The linker
# could pick that copy for code that must run on any processor. Needs x86-64.
set -euo pipefail
cd "$(dirname "$0")/.."

# Without optimisation, no call is hidden by inlining.
cmake -S . -B build/symbols --log-level=WARNING -DHALFWISE_SAMPLE=ON -DCMAKE_CXX_FLAGS=-O0
cmake --build build/symbols --target avx2 avx512 --parallel "$(getconf _NPROCESSORS_ONLN)"

for target in avx2 avx512; do
  # Names stay mangled, since nm cannot decode those of deeply nested lambdas.
  symbols=$(nm --extern-only --defined-only build/symbols/CMakeFiles/$target.dir/csrc/kernels/*.o)
  if grep -E ' [TW] ' <<<"$symbols" | grep -v "8halfwise${#target}$target"; then
    echo "The functions above are built for $target but lie outside its namespace." >&2
    exit 1
  fi
done
echo "Every function lies in its namespace."
