// Several vectors that go through each operation together. A long chain of operations on one vector
// leaves the processor waiting for results; with a pack, there is other work at hand.
#pragma once

#include "simd/target.h"

namespace halfwise::HALFWISE_TARGET {

template <int N>
struct Pack {
  Floats vectors[N];

  Floats operator[](int k) const { return vectors[k]; }
};

// Returns the pack of `vector(k)`.
template <int N, class Function>
Pack<N> make_pack(Function vector) {
  Pack<N> pack;
#pragma GCC unroll 8
  for (int k = 0; k < N; ++k) pack.vectors[k] = vector(k);
  return pack;
}

#define HALFWISE_PACK_OPERATOR(op)                            \
  template <int N>                                            \
  Pack<N> operator op(const Pack<N>& a, const Pack<N>& b) {   \
    return make_pack<N>([&](int k) { return a[k] op b[k]; }); \
  }                                                           \
  template <int N>                                            \
  Pack<N> operator op(const Pack<N>& a, float b) {            \
    return make_pack<N>([&](int k) { return a[k] op b; });    \
  }
HALFWISE_PACK_OPERATOR(+)
HALFWISE_PACK_OPERATOR(-)
HALFWISE_PACK_OPERATOR(*)
HALFWISE_PACK_OPERATOR(/)
#undef HALFWISE_PACK_OPERATOR

// Where a pack lies in an array: N vectors from element `first` on, each of `lanes` lanes.
template <int N>
struct Place {
  int64_t first;
  int lanes = kLanes;

  // For scratch memory, which has room past its end.
  Place whole() const { return {first}; }

  // Returns the pack of `reader(i, lanes)`.
  template <class Reader>
  Pack<N> read(Reader reader) const {
    return make_pack<N>([&](int k) { return reader(first + k * kLanes, lanes); });
  }

  // Calls `writer(i, lanes, vector)` for each vector of the pack.
  template <class Writer>
  void write(const Pack<N>& pack, Writer writer) const {
#pragma GCC unroll 8
    for (int k = 0; k < N; ++k) writer(first + k * kLanes, lanes, pack[k]);
  }
};

// As many as leave registers for the constants.
constexpr int kPack = 4;

// Calls `body(place)` for the whole packs in begin..end-1, and returns where they end.
template <class Body>
int64_t for_each_pack(int64_t begin, int64_t end, Body body) {
  for (; begin + kPack * kLanes <= end; begin += kPack * kLanes) body(Place<kPack>{begin});
  return begin;
}

// Calls `body(place)` for whole packs, then for single vectors, of which the last may be partial.
template <class Body>
void for_each_place(int64_t begin, int64_t end, Body body) {
  for (int64_t i = for_each_pack(begin, end, body); i < end; i += kLanes) {
    body(Place<1>{i, end - i < kLanes ? int(end - i) : kLanes});
  }
}

}  // namespace halfwise::HALFWISE_TARGET
