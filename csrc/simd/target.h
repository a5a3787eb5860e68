// The vector types, and the few operations that each instruction set spells in its own way.
// All others are the operators that GCC and Clang give to vectors.
//
// Everything under simd/ and kernels/ is compiled once per instruction set, inside the namespace
// HALFWISE_TARGET. It must not use inline functions from outside it, the standard library's
// included: the linker could give their AVX-512 copies to every caller.
#pragma once

#include <cstdint>

#if defined(HALFWISE_TARGET_avx512) || defined(HALFWISE_TARGET_avx2)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace halfwise::HALFWISE_TARGET {

#if defined(HALFWISE_TARGET_avx512)
constexpr int kLanes = 16;
#elif defined(HALFWISE_TARGET_avx2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// A cast between vectors of one size keeps the bits.
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using ShortInts = int16_t __attribute__((vector_size(2 * kLanes)));
using Doubles = double __attribute__((vector_size(4 * kLanes)));  // Half as many lanes.

// Subtracting zero changes no float, not even -0.
inline Floats splat(float x) { return x - Floats{}; }
inline Words splat_word(uint32_t x) { return x - Words{}; }

// `narrow` needs words below 2^16. `multiply_add` may round once or twice. `larger(a, b)` is b
// if either is NaN. `fold_lanes` combines all lanes in pairs, by a function of two vectors.
// `upper_halves` packs the top 16 bits of each lane of one vector, and then of another.

#if defined(HALFWISE_TARGET_avx512)

inline Words widen(Shorts x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
inline Shorts narrow(Words x) { return Shorts(_mm512_cvtepi32_epi16(__m512i(x))); }
inline Floats from_float16(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
inline Shorts to_float16(Floats x) { return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline Doubles low_doubles(Floats x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
inline Doubles high_doubles(Floats x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
inline Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }

inline Words upper_halves(Words a, Words b) {
  const Words odd = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x30001;
  return Words(_mm512_permutex2var_epi16(__m512i(a), __m512i(odd), __m512i(b)));
}

template <class Combine>
float fold_lanes(Floats x, Combine combine) {
  x = combine(x, _mm512_shuffle_f32x4(x, x, 0x4e));
  x = combine(x, _mm512_shuffle_f32x4(x, x, 0xb1));
  x = combine(x, _mm512_permute_ps(x, 0x4e));
  return combine(x, _mm512_permute_ps(x, 0xb1))[0];
}

#elif defined(HALFWISE_TARGET_avx2)

inline Words widen(Shorts x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
inline Shorts narrow(Words x) {
  const __m256i both = __m256i(x);
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}
inline Floats from_float16(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
inline Shorts to_float16(Floats x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline Doubles low_doubles(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
inline Doubles high_doubles(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }

inline Words upper_halves(Words a, Words b) {
  const __m256i packed = _mm256_packus_epi32(__m256i(a >> 16), __m256i(b >> 16));
  return Words(_mm256_permute4x64_epi64(packed, 0xd8));
}

template <class Combine>
float fold_lanes(Floats x, Combine combine) {
  x = combine(x, _mm256_permute2f128_ps(x, x, 1));
  x = combine(x, _mm256_permute_ps(x, 0x4e));
  return combine(x, _mm256_permute_ps(x, 0xb1))[0];
}

#else

inline Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
inline Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }
inline Doubles low_doubles(Floats x) { return Doubles{x[0], x[1]}; }
inline Doubles high_doubles(Floats x) { return Doubles{x[2], x[3]}; }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

inline Words upper_halves(Words a, Words b) {
  const Shorts both[] = {narrow(a >> 16), narrow(b >> 16)};
  return __builtin_bit_cast(Words, both);
}

template <class Combine>
float fold_lanes(Floats x, Combine combine) {
  x = combine(x, Floats{x[2], x[3], x[0], x[1]});
  return combine(x, Floats{x[1], x[0], x[3], x[2]})[0];
}

#ifdef __aarch64__

inline Floats from_float16(Shorts x) { return Floats(vcvt_f32_f16(float16x4_t(x))); }
inline Shorts to_float16(Floats x) { return Shorts(vcvt_f16_f32(float32x4_t(x))); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats square_root(Floats x) { return vsqrtq_f32(x); }

#else

constexpr uint32_t kBiasGap = (127 - 15) << 23;  // Between the two types' exponents.

inline Floats from_float16(Shorts x) {
  const Words bits = widen(x);
  const Ints size = Ints(bits & 0x7fff);
  const Words tiny = Words(__builtin_convertvector(size, Floats) * 0x1p-24f);
  const Words normal = Words(size << 13) + kBiasGap;
  const Words wide = size < 0x400 ? tiny : size < 0x7c00 ? normal : normal | 0x7f800000;
  return Floats(wide | (bits & 0x8000) << 16);
}

inline Shorts to_float16(Floats x) {
  const Words size = Words(x) & 0x7fffffff;
  // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so the sum does the rounding.
  const Words tiny = Words(Floats(size) + 0.5f) - Words(splat(0.5f));
  const Words normal = (size - kBiasGap + 0xfff + (size >> 13 & 1)) >> 13;
  Words half = Floats(size) < 0x1p-14f ? tiny : normal;
  half = Floats(size) < 0x1p16f ? half : splat_word(0x7c00);
  half = x == x ? half : splat_word(0x7e00);
  return narrow(half | (Words(x) >> 16 & 0x8000));
}

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

inline Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

#endif
#endif

// Adds to each lane of `sum` the dot product of the two bfloat16 values in that lane of `a` and
// `b`. Call it only if `multiplies_pairs()`. It is assembly so that it needs no build of its own.

#if defined(HALFWISE_TARGET_avx512)

constexpr bool kMayMultiplyPairs = true;

inline Floats multiply_add_pairs(Floats a, Floats b, Floats sum) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

#else

constexpr bool kMayMultiplyPairs = false;

Floats multiply_add_pairs(Floats a, Floats b, Floats sum);

#endif

// The first n < kLanes lanes of a vector of 2- or 4-byte values. A load leaves the others zero.

#if defined(HALFWISE_TARGET_avx512)

template <class Vector>
Vector load_part(const void* from, int n) {
  if constexpr (sizeof(Vector) == sizeof(Shorts)) {
    return Vector(_mm256_maskz_loadu_epi16((1u << n) - 1, from));
  } else {
    return Vector(_mm512_maskz_loadu_epi32((1u << n) - 1, from));
  }
}

template <class Vector>
void store_part(void* to, Vector x, int n) {
  if constexpr (sizeof(Vector) == sizeof(Shorts)) {
    _mm256_mask_storeu_epi16(to, (1u << n) - 1, __m256i(x));
  } else {
    _mm512_mask_storeu_epi32(to, (1u << n) - 1, __m512i(x));
  }
}

#else

// Lane by lane, since a copy of unknown length is a call that spills every register.
template <class Vector>
Vector load_part(const void* from, int n) {
  Vector x{};
#pragma GCC unroll 8
  for (int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane == n) break;
    auto value = x[0];
    __builtin_memcpy(&value, static_cast<const char*>(from) + lane * sizeof value, sizeof value);
    x[lane] = value;
  }
  return x;
}

template <class Vector>
void store_part(void* to, Vector x, int n) {
#pragma GCC unroll 8
  for (int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane == n) break;
    const auto value = x[lane];
    __builtin_memcpy(static_cast<char*>(to) + lane * sizeof value, &value, sizeof value);
  }
}

#endif

}  // namespace halfwise::HALFWISE_TARGET
