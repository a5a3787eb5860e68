// The AVX-512 intrinsics that csrc/simd/target.h uses, each as its AVX2 twin on both halves.
// Included ahead of the AVX-512 sources, this lets them run on a processor without AVX-512.
#pragma once

#include <immintrin.h>

namespace halfwise::avx512::emulated {

template <class Half, class Whole>
Half part(const Whole& whole, int which) {
  static_assert(sizeof(Whole) == 2 * sizeof(Half));
  Half half;
  __builtin_memcpy(&half, reinterpret_cast<const char*>(&whole) + which * sizeof half, sizeof half);
  return half;
}

// Joins `half(0)` and `half(1)`.
template <class Whole, class Function>
Whole join(Function half) {
  const decltype(half(0)) halves[] = {half(0), half(1)};
  return __builtin_bit_cast(Whole, halves);
}

inline __m256 floats(__m512 x, int which) { return part<__m256>(x, which); }
inline __m256d doubles(__m512d x, int which) { return part<__m256d>(x, which); }

inline __m512i cvtepu16_epi32(__m256i x) {
  return join<__m512i>([=](int i) { return _mm256_cvtepu16_epi32(part<__m128i>(x, i)); });
}

// AVX2 has no twin of this one, which truncates.
inline __m256i cvtepi32_epi16(__m512i x) {
  using Wide = int __attribute__((vector_size(64)));
  using Narrow = short __attribute__((vector_size(32)));
  return __m256i(__builtin_convertvector(Wide(x), Narrow));
}

inline __m512 cvtph_ps(__m256i x) {
  return join<__m512>([=](int i) { return _mm256_cvtph_ps(part<__m128i>(x, i)); });
}

template <int kRounding>
__m256i cvtps_ph(__m512 x) {
  return join<__m256i>([=](int i) { return _mm256_cvtps_ph(floats(x, i), kRounding); });
}

inline __m512d cvtps_pd(__m256 x) {
  return join<__m512d>([=](int i) { return _mm256_cvtps_pd(part<__m128>(x, i)); });
}

inline __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return join<__m512>(
      [=](int i) { return _mm256_fmadd_ps(floats(a, i), floats(b, i), floats(c, i)); });
}

inline __m512d fmadd_pd(__m512d a, __m512d b, __m512d c) {
  return join<__m512d>(
      [=](int i) { return _mm256_fmadd_pd(doubles(a, i), doubles(b, i), doubles(c, i)); });
}

inline __m512 max_ps(__m512 a, __m512 b) {
  return join<__m512>([=](int i) { return _mm256_max_ps(floats(a, i), floats(b, i)); });
}

inline __m512 sqrt_ps(__m512 x) {
  return join<__m512>([=](int i) { return _mm256_sqrt_ps(floats(x, i)); });
}

}  // namespace halfwise::avx512::emulated

// Some compilers define these two as macros.
#undef _mm512_cvtps_ph
#undef _mm512_extractf32x8_ps

#define _mm512_castps512_ps256(x) emulated::floats(x, 0)
#define _mm512_cvtepi32_epi16 emulated::cvtepi32_epi16
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_pd emulated::cvtps_pd
#define _mm512_cvtps_ph(x, rounding) emulated::cvtps_ph<rounding>(x)
#define _mm512_extractf32x8_ps emulated::floats
#define _mm512_fmadd_pd emulated::fmadd_pd
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_max_ps emulated::max_ps
#define _mm512_sqrt_ps emulated::sqrt_ps
