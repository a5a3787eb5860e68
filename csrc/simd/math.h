// Arithmetic on vectors, beyond their operators.
#pragma once

#include "simd/pack.h"

namespace halfwise::HALFWISE_TARGET {

inline Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Zeroes the lanes outside begin..end-1.
inline Floats only_lanes(Floats x, int begin, int end) {
  return Words(lane_numbers() - begin) < uint32_t(end - begin) ? x : Floats{};
}

inline Floats add_up(const Pack<4>& x) { return (x[0] + x[1]) + (x[2] + x[3]); }

inline double sum_lanes(Doubles x) {
  double sum = x[0];
  for (int lane = 1; lane < kLanes / 2; ++lane) sum += x[lane];
  return sum;
}

inline Doubles fold_to_doubles(Floats x) { return low_doubles(x) + high_doubles(x); }

inline float largest_lane(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) { return larger(a, b); });
}

inline float add_lanes(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) { return a + b; });
}

inline Floats vector_of(float x, int) { return splat(x); }

template <int N>
Floats vector_of(const Pack<N>& x, int k) {
  return x[k];
}

// Each of `b` and `c` is a pack or a float.
template <int N, class B, class C>
Pack<N> multiply_add(const Pack<N>& a, const B& b, const C& c) {
  return make_pack<N>([&](int k) { return multiply_add(a[k], vector_of(b, k), vector_of(c, k)); });
}

inline float reciprocal(float x) { return 1 / x; }

template <int N>
Pack<N> reciprocal(const Pack<N>& x) {
  return make_pack<N>([&](int k) { return 1.f / x[k]; });
}

inline float square_root(float x) { return __builtin_sqrtf(x); }

template <int N>
Pack<N> square_root(const Pack<N>& x) {
  return make_pack<N>([&](int k) { return square_root(x[k]); });
}

// e^x for x <= 0, to a relative error of 2e-7. NaN stays NaN, and results below 8e-39 are zero.
template <int N>
Pack<N> exp_nonpositive(Pack<N> x) {
  // e^x = 2^n e^r. Adding kShift rounds to a whole n and leaves n + 127 in the low bits.
  constexpr float kShift = 0x1.8p23f + 127;
  constexpr double kLog2 = 0.6931471805599453;
  constexpr float kLog2High = 0x1.62ep-1f;  // Short, so that its product with n is exact.
  // A minimax fit of e^r for |r| <= log(2) / 2, highest power first.
  constexpr float kTerms[] = {0.00829031412f, 0.0418979786f, 0.166676372f,
                              0.499991506f,   0.999999702f,  1.f};
  const auto add_product = [](const Pack<N>& sum, const Pack<N>& a, float b) {
    return make_pack<N>([&](int k) { return multiply_add(a[k], splat(b), sum[k]); });
  };

  // At -88, n is -127, for which the bits made below are those of zero.
  x = make_pack<N>([&](int k) { return larger(splat(-88), x[k]); });
  const Pack<N> shifted =
      add_product(make_pack<N>([](int) { return splat(kShift); }), x, 1 / kLog2);
  const Pack<N> n = shifted - kShift;
  const Pack<N> r = add_product(add_product(x, n, -kLog2High), n, kLog2High - kLog2);
  Pack<N> fit = make_pack<N>([&](int) { return splat(kTerms[0]); });
#pragma GCC unroll 5
  for (int i = 1; i < 6; ++i) {
    fit = make_pack<N>([&](int k) { return multiply_add(fit[k], r[k], splat(kTerms[i])); });
  }
  return make_pack<N>([&](int k) { return fit[k] * Floats(Words(shifted[k]) << 23); });
}

inline float exp_nonpositive(float x) { return exp_nonpositive(Pack<1>{splat(x)})[0][0]; }

// A function's value, and its derivative.
template <int N>
struct Curve {
  Pack<N> value, slope;
};

template <int N>
Pack<N> magnitude(const Pack<N>& x) {
  return make_pack<N>([&](int k) { return Floats(Words(x[k]) & 0x7fffffff); });
}

template <int N>
Curve<N> sigmoid(const Pack<N>& x) {
  const Pack<N> e = exp_nonpositive(magnitude(x) * -1.f), upper = reciprocal(e + 1.f);
  const Pack<N> lower = e * upper;
  return {make_pack<N>([&](int k) { return x[k] < 0 ? lower[k] : upper[k]; }), lower * upper};
}

template <int N>
Curve<N> hyperbolic_tangent(const Pack<N>& x) {
  const Pack<N> size = magnitude(x), e = exp_nonpositive(size * -2.f), r = reciprocal(e + 1.f);
  const Pack<N> value = make_pack<N>([&](int k) {
    // Near zero, 1 - e would cancel.
    const Floats square = x[k] * x[k], near = 1.f + square * (square * (2.f / 15) - 1.f / 3);
    const Floats positive = size[k] < 0.125f ? size[k] * near : (1.f - e[k]) * r[k];
    return Floats(Words(positive) | (Words(x[k]) & 0x80000000));
  });
  return {value, e * r * r * 4.f};
}

// log(x) for finite x >= 1, to a relative error of 3e-7. NaN stays NaN.
template <int N>
Pack<N> logarithm(const Pack<N>& x) {
  return make_pack<N>([&](int k) {
    // x = 2^n m, with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh(s).
    const Words n = (Words(x[k]) - 0x3f3504f3) >> 23;
    const Floats m = Floats(Words(x[k]) - (n << 23)), s = (m - 1.f) / (m + 1.f);
    Floats series = splat(2.f / 9);
#pragma GCC unroll 4
    for (int i = 7; i > 0; i -= 2) series = multiply_add(series, s * s, splat(2.f / i));
    const Floats whole = __builtin_convertvector(Ints(n), Floats) * 0.6931471805599453f;
    return x[k] == x[k] ? multiply_add(series, s, whole) : x[k];
  });
}

inline float logarithm(float x) { return logarithm(Pack<1>{splat(x)})[0][0]; }

}  // namespace halfwise::HALFWISE_TARGET
