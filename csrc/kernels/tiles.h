// The small matrix products inside a fused kernel, whose sums must stay in float32.
//
// Operands are made of 32-bit words. A word is a float, or with `kPairs` two bfloat16 values that
// are neighbours along the sum. Either way every product is exact.
#pragma once

#include "kernels/work.h"
#include "simd/math.h"
#include "simd/memory.h"
#include "simd/shuffle.h"

namespace halfwise::HALFWISE_TARGET {

// A tile of sums fills most of the registers.
constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int64_t kPanel = kTileVectors * kLanes;

// This much of a panel stays in the first-level cache.
constexpr int64_t kTileDepth = 96;

// A row length for scratch memory that keeps rows from evicting each other.
inline int64_t odd_stride(int64_t count) { return (divide_up(count, 16) | 1) * 16; }

template <bool kValue>
struct Flag {
  static constexpr bool value = kValue;
};

// Calls `body` with a value of the half type, and a `Flag` that says whether words hold pairs.
template <class Body>
void with_words(Type type, Body body) {
  if constexpr (kMayMultiplyPairs) {
    if (type == Type::kBFloat16 && multiplies_pairs()) return body(BFloat16{}, Flag<true>{});
  }
  with_half(type, [&](auto half) { body(half, Flag<false>{}); });
}

template <bool kPairs>
int64_t words_for(int64_t count) {
  return kPairs ? divide_up(count, 2) : count;
}

// The left operand, in any layout.
struct Left {
  const float* words;
  int64_t row_stride, depth_stride;
};

// The right operand: panels of kPanel columns, each row after row. Spare columns are zero.
struct Right {
  float* words;
  int64_t depth;  // In words.

  static int64_t size(int64_t depth, int64_t columns) {
    return divide_up(columns, kPanel) * kPanel * depth;
  }
  float* at(int64_t k, int64_t column) const {
    return words + (column / kPanel * depth + k) * kPanel + column % kPanel;
  }
};

template <bool kPairs, class T>
void to_words(const T* from, int64_t count, float* to) {
  if constexpr (kPairs) {
    if (count % 2) to[count / 2] = 0;
    __builtin_memcpy(to, from, count * sizeof(T));
  } else {
    convert(from, to, count);
  }
}

// Fills `to` from a matrix whose rows are its columns.
template <bool kPairs, class T>
void pack_columns(const T* from, int64_t stride, int64_t depth, int64_t columns, Right to) {
  constexpr int64_t kRun = kLanes * (1 + kPairs);
  for (int64_t j = 0; j < divide_up(columns, kPanel) * kPanel; j += kLanes) {
    for (int64_t k = 0; k < depth; k += kRun) {
      const int64_t count = min(kRun, depth - k);
      Words lines[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        float run[kLanes] = {};
        if (j + i < columns) {
          const T* const line = from + (j + i) * stride + k;
          prefetch(line, Place<1>{0}, kLanes * stride);
          count == kRun ? to_words<kPairs>(line, kRun, run) : to_words<kPairs>(line, count, run);
        }
        lines[i] = Words(load(run));
      }
      transpose_lines(lines);
      for (int64_t i = 0; i < words_for<kPairs>(count); ++i) {
        store(to.at(words_for<kPairs>(k) + i, j), Floats(lines[i]));
      }
    }
  }
}

// Fills `to` from a matrix whose rows are its rows.
template <bool kPairs, class T>
void pack_rows(const T* from, int64_t stride, int64_t depth, int64_t columns, Right to) {
  for (int64_t k = 0; k < depth; k += 1 + kPairs) {
    for_each_vector(0, columns, [&](int64_t j, int n) {
      prefetch(from + k * stride, Place<1>{j}, 4 * stride);
      Floats x = load(from + k * stride + j, n);
      if constexpr (kPairs) {
        prefetch(from + k * stride, Place<1>{j}, 5 * stride);
        const Floats next = k + 1 < depth ? load(from + (k + 1) * stride + j, n) : Floats{};
        x = Floats(Words(x) >> 16 | Words(next));
      }
      store(to.at(words_for<kPairs>(k), j), x);
    });
  }
}

struct Tile {
  Left left;
  const float* right;
  int64_t depth;
  float* out;
  int64_t out_stride;
  bool adds;
};

template <bool kPairs, int kRows, int kVectors>
[[gnu::noinline]] void multiply_tile(const Tile& tile) {
  Floats sums[kRows * kVectors] = {};
  float* const out = tile.out;
  const int64_t out_stride = tile.out_stride, row_stride = tile.left.row_stride;
  const auto place = [=](int i) { return out + i / kVectors * out_stride + i % kVectors * kLanes; };
  const float *left = tile.left.words, *right = tile.right;
  for (int64_t k = tile.depth; k > 0; --k, left += tile.left.depth_stride, right += kPanel) {
    const Pack<kVectors> b = load(right, Place<kVectors>{0});
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Floats a = Floats(splat_word(__builtin_bit_cast(uint32_t, left[row * row_stride])));
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        Floats& sum = sums[row * kVectors + v];
        if constexpr (kPairs) {
          sum = multiply_add_pairs(a, b[v], sum);
        } else {
          sum = multiply_add(a, b[v], sum);
        }
      }
    }
  }
  // The old sums come last, since one long chain of additions would stall at 2^24.
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(place(i), tile.adds ? sums[i] + load(place(i)) : sums[i]);
  }
}

template <bool kPairs, int kRows = kTileRows, int kVectors = kTileVectors>
void multiply_part(const Tile& tile, int64_t rows, int64_t vectors) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_part<kPairs, kRows - 1, kVectors>(tile, rows, vectors);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_part<kPairs, kRows, kVectors - 1>(tile, rows, vectors);
  }
  multiply_tile<kPairs, kRows, kVectors>(tile);
}

// Float32 results. Each row has room for whole vectors.
struct Sums {
  float* values;
  int64_t stride;

  float* row(int64_t i) const { return values + i * stride; }
  void clear(int64_t rows) const { __builtin_memset(values, 0, rows * stride * sizeof(float)); }
  Left as_left() const { return {values, stride, 1}; }
  Left transposed() const { return {values, 1, stride}; }
};

// out = left x right, or out += left x right. `depth` counts words, and is not zero.
template <bool kPairs>
[[gnu::noinline]] void multiply(Left left, Right right, int64_t rows, int64_t depth,
                                int64_t columns, Sums out, bool adds = false) {
  for (int64_t j = 0; j < columns; j += kPanel) {
    for (int64_t k = 0; k < depth; k += kTileDepth) {
      for (int64_t i = 0; i < rows; i += kTileRows) {
        Left part = left;
        part.words += i * left.row_stride + k * left.depth_stride;
        const Tile tile{part,           right.at(k, j), min(kTileDepth, depth - k),
                        out.row(i) + j, out.stride,     adds || k > 0};
        multiply_part<kPairs>(tile, rows - i, divide_up(columns - j, kLanes));
      }
    }
  }
}

// Hands out pieces of scratch memory. With a null start, it only counts.
struct Room {
  float* start = nullptr;
  int64_t used = 0;

  float* take(int64_t count) {
    float* const piece = start ? start + used : nullptr;
    used += divide_up(count, 16) * 16;
    return piece;
  }
  Sums sums(int64_t rows, int64_t columns) {
    return {take(rows * odd_stride(columns)), odd_stride(columns)};
  }
  Right right(int64_t depth, int64_t columns) { return {take(Right::size(depth, columns)), depth}; }
};

// Calls `body(scratch, task)` for each task, where `scratch` is the thread's own `lay_out(room)`.
template <class LayOut, class Body>
void parallel_with_room(int64_t tasks, int threads, LayOut lay_out, Body body) {
  Room counter;
  lay_out(counter);
  if (tasks < 2) threads = 1;
  const Buffer<float> memory(threads * counter.used);
  parallel_for(tasks, threads, [&](int64_t task) {
    Room room{&memory[thread_number() % threads * counter.used]};
    body(lay_out(room), task);
  });
}

}  // namespace halfwise::HALFWISE_TARGET
