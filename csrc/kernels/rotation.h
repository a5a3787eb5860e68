// The Hadamard transform in blocks of 64, by butterflies that pair values 1, 2, ... 32 apart.
#pragma once

#include <utility>

#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {

constexpr int kRotated = 64;

// What a value is multiplied by first. The reference says why the signs are these.
inline float rotation_factor(int64_t i) {
  return __builtin_parity(unsigned(i & i >> 3 & 7)) ? -0.125f : 0.125f;
}

// The butterflies between whole vectors.
template <int N>
void mix_vectors(Floats (&x)[N]) {
#pragma GCC unroll 4
  for (int gap = 1; gap < N; gap *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) {
      if (i & gap) continue;
      const Floats a = x[i], b = x[i + gap];
      x[i] = a + b;
      x[i + gap] = a - b;
    }
  }
}

// The butterflies inside each vector. The vectors take each step together, as those of a pack do.
template <int kGap = 1, int N, int... kLane>
void mix_lanes(Floats (&x)[N], std::integer_sequence<int, kLane...> lanes) {
#pragma GCC unroll 16
  for (Floats& own : x) {
#ifdef __clang__
    const Floats partner = __builtin_shufflevector(own, own, (kLane ^ kGap)...);
#else
    const Floats partner = __builtin_shuffle(own, Ints{(kLane ^ kGap)...});
#endif
    own = multiply_add(own, Floats{(kLane & kGap ? -1.f : 1.f)...}, partner);
  }
  if constexpr (2 * kGap < kLanes) mix_lanes<2 * kGap>(x, lanes);
}

}  // namespace halfwise::HALFWISE_TARGET
