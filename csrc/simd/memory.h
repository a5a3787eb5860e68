// Loads and stores of whole and partial vectors, which convert to and from float32.
#pragma once

#include "kernels.h"
#include "simd/pack.h"

namespace halfwise::HALFWISE_TARGET {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

// Calls `body` with a value of the C++ type that `type` names.
template <class Body>
void with_type(Type type, Body body) {
  switch (type) {
    case Type::kFloat32:
      return body(float{});
    case Type::kFloat16:
      return body(Float16{});
    case Type::kBFloat16:
      return body(BFloat16{});
  }
}

// The same, for a type that is known not to be float32.
template <class Body>
void with_half(Type type, Body body) {
  type == Type::kFloat16 ? body(Float16{}) : body(BFloat16{});
}

// Rounds up to whole vectors.
inline int64_t padded(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

// Calls `body(i, n)` for each vector of begin..end-1. Only the last has n < kLanes.
template <class Body>
void for_each_vector(int64_t begin, int64_t end, Body body) {
  for (; begin + kLanes <= end; begin += kLanes) body(begin, kLanes);
  if (begin < end) body(begin, int(end - begin));
}

// Lanes from n up are zero.
template <class Vector>
Vector load_bits(const void* from, int n) {
  if (n < kLanes) return load_part<Vector>(from, n);
  Vector x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

template <class Vector>
void store_bits(void* to, Vector x, int n) {
  if (n < kLanes) return store_part(to, x, n);
  __builtin_memcpy(to, &x, sizeof x);
}

// Rounding could carry out of any other NaN, or leave it with the bits of infinity.
inline Words bits_to_round(Floats x) { return x == x ? Words(x) : splat_word(0x7fc00000); }

inline Floats from_bfloat16(Shorts x) { return Floats(widen(x) << 16); }

// The upper half of each word is the nearest bfloat16.
inline Words round_upper_half(Floats x) {
  const Words bits = Words(x);
  return x == x ? bits + 0x7fff + (bits >> 16 & 1) : splat_word(0x7fc00000);
}

inline Shorts to_bfloat16(Floats x) { return narrow(round_upper_half(x) >> 16); }

inline Floats load(const float* from, int n = kLanes) { return load_bits<Floats>(from, n); }
inline Floats load(const Float16* from, int n = kLanes) {
  return from_float16(load_bits<Shorts>(from, n));
}
inline Floats load(const BFloat16* from, int n = kLanes) {
  return from_bfloat16(load_bits<Shorts>(from, n));
}

inline void store(float* to, Floats x, int n = kLanes) { store_bits(to, x, n); }
inline void store(Float16* to, Floats x, int n = kLanes) { store_bits(to, to_float16(x), n); }
inline void store(BFloat16* to, Floats x, int n = kLanes) { store_bits(to, to_bfloat16(x), n); }

template <class T, int N>
Pack<N> load(const T* array, Place<N> at) {
  return at.read([=](int64_t i, int n) { return load(array + i, n); });
}

template <class T, int N>
void store(T* array, Place<N> at, const Pack<N>& pack) {
  at.write(pack, [=](int64_t i, int n, Floats x) { store(array + i, x, n); });
}

// Two vectors are narrowed for little more than the price of one.
inline void store(BFloat16* array, Place<kPack> at, const Pack<kPack>& pack) {
#pragma GCC unroll 4
  for (int k = 0; k < kPack; k += 2) {
    const Words both = upper_halves(round_upper_half(pack[k]), round_upper_half(pack[k + 1]));
    store_bits(array + at.first + k * kLanes, both, kLanes);
  }
}

// Fetches what a forward scan needs `ahead` elements after `at`. The hardware would stop at each
// page's end.
template <class T, int N>
void prefetch(const T* array, Place<N> at, int64_t ahead = 1024 / sizeof(T)) {
  // As an integer, since it may lie past the array, where a prefetch does no harm.
  const uintptr_t later = reinterpret_cast<uintptr_t>(array + at.first) + ahead * sizeof(T);
  for (unsigned byte = 0; byte < N * kLanes * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(later + byte));
  }
}

inline float load_one(const float* from) { return *from; }
inline float load_one(const Float16* from) { return from_float16(Shorts{uint16_t(*from)})[0]; }
inline float load_one(const BFloat16* from) {
  return __builtin_bit_cast(float, uint32_t(*from) << 16);
}

template <class T>
void store_one(T* to, float x) {
  store(to, splat(x), 1);
}

template <class From, class To>
[[gnu::flatten]] void convert(const From* from, To* to, int64_t count) {
  for_each_vector(0, count, [=](int64_t i, int n) { store(to + i, load(from + i, n), n); });
}

}  // namespace halfwise::HALFWISE_TARGET
