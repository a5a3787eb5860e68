// Two ways to go along the lines of a tensor, so that an op on a line is written once.
//
// A `Row` is one contiguous line, and a sum along it is a float. A `Strip` is several lines side by
// side, one in each lane, and a sum along them is a pack. Both call `body(at, slot)`, where `at` is
// a place in the tensor and `slot` is its place in an array that holds only the row or strip.
#pragma once

#include "kernels/work.h"
#include "simd/math.h"
#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {

constexpr int64_t kStrip = kPack * kLanes;

// Shorter rows would leave vectors part empty, so they are turned into a strip.
constexpr int64_t kShortLine = kLanes + kLanes / 2;

// Packs that are summed in float32, before they move to a float64 sum.
constexpr int64_t kPacksInRun = 32;

template <class T>
struct Two {
  T first, second;

  template <class U>
  void operator+=(const Two<U>& other) {
    first += other.first;
    second += other.second;
  }
};

template <class T>
Two(T, T) -> Two<T>;

// Vector by vector, since GCC would copy a whole pack through the stack.
template <int N>
Two<Pack<N>> two(const Pack<N>& a, const Pack<N>& b) {
  return {make_pack<N>([&](int k) { return a[k]; }), make_pack<N>([&](int k) { return b[k]; })};
}

inline Floats add_up(const Pack<kPack>& x, Place<kPack>) { return add_up(x); }
inline Floats add_up(const Pack<1>& x, Place<1> at) { return only_lanes(x[0], 0, at.lanes); }

// Adds the two packs of `terms(place)`, for elements begin..end-1, to the lanes of `sums`.
template <class Terms>
void add_terms(Two<Floats>& sums, int64_t begin, int64_t end, Terms terms) {
  for_each_place(begin, end, [&](auto at) {
    const auto both = terms(at);
    sums += Two{add_up(both.first, at), add_up(both.second, at)};
  });
}

inline Two<float> add_lanes(const Two<Floats>& x) {
  return {add_lanes(x.first), add_lanes(x.second)};
}

struct Row {
  int64_t size;

  int64_t slots() const { return size; }

  // How far ahead lies what will be needed soon, and what will be needed after this row.
  int64_t soon() const { return 1024; }
  int64_t next() const { return max(size, soon()); }

  template <class Body>
  void each(Body body) const {
    for_each_place(0, size, [&](auto at) { body(at, at); });
  }

  // Sums each of the two packs that `terms(at, slot)` returns.
  template <class Terms>
  Two<float> sums(Terms terms) const {
    Two<double> total{};
    for (int64_t begin = 0; begin < size; begin += kPacksInRun * kStrip) {
      Two<Floats> run{};
      const int64_t end = min(size, begin + kPacksInRun * kStrip);
      add_terms(run, begin, end, [&](auto at) { return terms(at, at); });
      total += add_lanes(run);
    }
    return {float(total.first), float(total.second)};
  }

  // The row must fill a vector.
  template <class T>
  float peak(const T* x) const {
    Floats peaks = load(x + size - kLanes);
    int64_t i = for_each_pack(0, size, [&](Place<kPack> at) {
      const Pack<kPack> values = load(x, at);
      peaks = larger(peaks, larger(larger(values[0], values[1]), larger(values[2], values[3])));
    });
    for (; i + kLanes < size; i += kLanes) peaks = larger(peaks, load(x + i));
    return largest_lane(peaks);
  }
};

template <int N>
struct Strip {
  int64_t size, stride;
  int lanes = kLanes;

  int64_t slots() const { return size * N * kLanes; }
  int64_t soon() const { return N * kLanes; }
  int64_t next() const { return soon(); }

  template <class Body>
  void each(Body body) const {
    each(0, size, body);
  }

  template <class Terms>
  Two<Pack<N>> sums(Terms terms) const {
    if (size <= 2 * kPacksInRun) return run_sums(0, size, terms);
    Two<Doubles> low[N] = {}, high[N] = {};
    for (int64_t begin = 0; begin < size; begin += 2 * kPacksInRun) {
      const auto [first, second] = run_sums(begin, min(size, begin + 2 * kPacksInRun), terms);
      for (int k = 0; k < N; ++k) {
        low[k] += Two{low_doubles(first[k]), low_doubles(second[k])};
        high[k] += Two{high_doubles(first[k]), high_doubles(second[k])};
      }
    }
    return {make_pack<N>([&](int k) { return join(low[k].first, high[k].first); }),
            make_pack<N>([&](int k) { return join(low[k].second, high[k].second); })};
  }

  template <class T>
  Pack<N> peak(const T* x) const {
    Pack<N> peaks = make_pack<N>([](int) { return splat(-__builtin_inff()); });
    each([&](auto at, auto) {
      const Pack<N> values = load(x, at);
      peaks = make_pack<N>([&](int k) { return larger(peaks[k], values[k]); });
    });
    return peaks;
  }

 private:
  template <class Body>
  void each(int64_t begin, int64_t end, Body body) const {
    for (int64_t j = begin; j < end; ++j) {
      body(Place<N>{j * stride, N == 1 ? lanes : kLanes}, Place<N>{j * N * kLanes});
    }
  }

  template <class Terms>
  Two<Pack<N>> run_sums(int64_t begin, int64_t end, Terms terms) const {
    Two<Pack<N>> sums{};
    each(begin, end, [&](auto at, auto slot) {
      const auto both = terms(at, slot);
      sums = {sums.first + both.first, sums.second + both.second};
    });
    return sums;
  }

  static Floats join(Doubles low, Doubles high) {
    Floats x{};
    for (int lane = 0; lane < kLanes / 2; ++lane) {
      x[lane] = float(low[lane]);
      x[lane + kLanes / 2] = float(high[lane]);
    }
    return x;
  }
};

// Up to kStrip short rows, turned so that each lies in one lane. Lanes past the last are zero.
template <class T, int64_t kLongest>
struct Tile {
  alignas(64) T values[kLongest * kStrip];

  void read(const T* from, int64_t rows, int64_t size) {
    if (rows < kStrip) __builtin_memset(values, 0, size * kStrip * sizeof(T));
    for (int64_t j = 0; j < size; ++j) {
#pragma GCC unroll 8
      for (int64_t row = 0; row < rows; ++row) values[j * kStrip + row] = from[row * size + j];
    }
  }

  void write(T* to, int64_t rows, int64_t size) const {
    for (int64_t j = 0; j < size; ++j) {
#pragma GCC unroll 8
      for (int64_t row = 0; row < rows; ++row) to[row * size + j] = values[j * kStrip + row];
    }
  }
};

}  // namespace halfwise::HALFWISE_TARGET
