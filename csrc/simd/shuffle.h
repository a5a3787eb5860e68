// Transposing a square of vectors.
#pragma once

#include <utility>

#include "simd/target.h"

namespace halfwise::HALFWISE_TARGET {

// Interleaves the halves of `a` and `b` that start at kFirst.
template <int kFirst, class Line, int... kLane>
Line interleave(Line a, Line b, std::integer_sequence<int, kLane...>) {
  constexpr int kSide = sizeof...(kLane);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kSide)...);
#else
  return __builtin_shuffle(a, b, Line{(kFirst + kLane / 2 + kLane % 2 * kSide)...});
#endif
}

// As many perfect shuffles as a line's index has bits transpose a square. Lanes are integers.
template <class Line, int kSide>
[[gnu::always_inline]] inline void transpose_lines(Line (&lines)[kSide]) {
  constexpr int kHalf = kSide / 2;
  constexpr auto kLanesOfLine = std::make_integer_sequence<int, kSide>{};
  Line next[kSide];
#pragma GCC unroll 5
  for (int bit = 1; bit < kSide; bit *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kHalf; ++i) {
      next[2 * i] = interleave<0>(lines[i], lines[i + kHalf], kLanesOfLine);
      next[2 * i + 1] = interleave<kHalf>(lines[i], lines[i + kHalf], kLanesOfLine);
    }
#pragma GCC unroll 32
    for (int i = 0; i < kSide; ++i) lines[i] = next[i];
  }
}

}  // namespace halfwise::HALFWISE_TARGET
