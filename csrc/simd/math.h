// Arithmetic on vectors, beyond their operators.
#pragma once

#include "simd/target.h"

namespace halfwise::HALFWISE_TARGET {

inline Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Zeroes the lanes from n up.
inline Floats first_lanes(Floats x, int n) {
  return n == kLanes ? x : lane_numbers() < n ? x : Floats{};
}

inline double sum_lanes(Doubles x) {
  double sum = x[0];
  for (int lane = 1; lane < kLanes / 2; ++lane) sum += x[lane];
  return sum;
}

inline Doubles fold_to_doubles(Floats x) { return low_doubles(x) + high_doubles(x); }

inline float largest_lane(Floats x) {
  float largest = x[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
}

// e^x for x <= 0, to about one unit of rounding. NaN stays NaN, and results below 2e-38 are zero.
inline Floats exp_nonpositive(Floats x) {
  // e^x = 2^n e^r. Adding kShift rounds to a whole n and leaves n + 127 in the low bits.
  constexpr float kShift = 0x1.8p23f + 127;
  constexpr double kLog2 = 0.6931471805599453;
  constexpr float kLog2High = 0x1.62ep-1f;  // Short, so that its product with n is exact.
  const Floats shifted = multiply_add(x, splat(1 / kLog2), splat(kShift));
  const Floats n = shifted - kShift;
  Floats r = multiply_add(n, splat(-kLog2High), x);
  r = multiply_add(n, splat(kLog2High - kLog2), r);
  // With |r| <= log(2) / 2, the terms that Taylor's series leaves out are below 1e-8.
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  for (const float term : kTerms) series = multiply_add(series, r, splat(term));
  return x < -87.f ? Floats{} : series * Floats(Words(shifted) << 23);
}

}  // namespace halfwise::HALFWISE_TARGET
