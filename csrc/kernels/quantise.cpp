// Smooths, rotates and rounds a matrix to 8 bits, along its rows or down its columns.
#include "kernels/eight_bit.h"
#include "kernels/rotation.h"
#include "kernels/work.h"
#include "simd/bytes.h"
#include "simd/math.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// The columns that are rotated together. A block of them stays in the first cache.
constexpr int64_t kTile = 64;
// The most columns in a task, and the most tasks down a column.
constexpr int64_t kStrip = 1024, kMostBands = 32;
// The longest columns whose tiles, once rotated, stay in the outer caches.
constexpr int64_t kLongestHeld = 8192;

// As integers, magnitudes keep their order, and NaN comes last.
Ints larger_size(Ints peak, Floats x) {
  const Ints size = Ints(x) & 0x7fffffff;
  return size > peak ? size : peak;
}

struct Scale {
  Floats forward, back;
};

Scale scale_for(Ints peak, bool is_float8) {
  const Floats size = larger(splat(0x1p-118f), Floats(peak)), top = splat(is_float8 ? 448 : 127);
  return {top / size, peak < 0x7f800000 ? size / top : splat(__builtin_nanf(""))};
}

// Adding a large number rounds, to even, and leaves the result in the sum's last bits.
template <bool kFloat8>
void store_rounded(uint8_t* to, Floats x, int n = kLanes) {
  Words code = Words(x + 0x1.8p23f);
  if constexpr (kFloat8) {
    const Words size = Words(x) & 0x7fffffff;
    const Words normal = (size - ((127 - 7) << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
    code = Floats(size) < 0x1p-6f ? Words(Floats(size) + 0x1p14f) : normal;
    code |= Words(x) >> 24 & 0x80;
  }
  const Bytes bytes = low_bytes(code);
  __builtin_memcpy(to, &bytes, n);
}

// Fetches a line into the second cache only: rows that lie a page apart share a set of the first.
template <class T>
void fetch_later(const T* from, int64_t ahead) {
  const uintptr_t later = reinterpret_cast<uintptr_t>(from) + ahead * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(later), 0, 2);
}

int64_t in_blocks(int64_t depth) { return divide_up(depth, kRotated) * kRotated; }

// Returns a `Smoothing` in whole blocks, with the rotation's factors in both of its vectors. A dot
// product of two such vectors is `kRotated` times too small. `room` holds the two.
Smoothing with_signs(const Smoothing& given, int64_t depth, float* room) {
  const int64_t end = in_blocks(depth);
  for (int64_t i = 0; i < end; ++i) {
    const float sign = rotation_factor(i);
    room[i] = i >= depth ? 0 : given.factors ? sign * given.factors[i] : sign;
    if (given.direction) room[end + i] = i >= depth ? 0 : sign * given.direction[i];
  }
  return {room, given.direction ? room + end : nullptr};
}

constexpr int kVectors = kRotated / kLanes;

// Calls `take(first, vectors)` for each block of the row times `factors`.
template <class T, class Take>
void for_each_block(const T* row, int64_t depth, const float* factors, Take take) {
  const auto block = [&](int64_t first, auto read) {
    Floats x[kVectors];
#pragma GCC unroll 16
    for (int k = 0; k < kVectors; ++k) {
      x[k] = read(first + k * kLanes) * load(factors + first + k * kLanes);
    }
    take(first, x);
  };
  int64_t first = 0;
  for (; first + kRotated <= depth; first += kRotated) {
    block(first, [=](int64_t i) { return load(row + i); });
  }
  if (first < depth) {
    block(first, [=](int64_t i) {
      return i < depth ? load(row + i, int(min(kLanes, depth - i))) : Floats{};
    });
  }
}

template <class T>
[[gnu::flatten, gnu::noinline]] float share_of_row(const T* row, int64_t depth, Smoothing how) {
  Floats sums[kVectors] = {};
  for_each_block(row, depth, how.factors, [&](int64_t first, const Floats(&x)[kVectors]) {
#pragma GCC unroll 16
    for (int k = 0; k < kVectors; ++k) {
      sums[k] = multiply_add(x[k], load(how.direction + first + k * kLanes), sums[k]);
    }
  });
  for (int k = 1; k < kVectors; ++k) sums[0] += sums[k];
  return add_lanes(sums[0]) * kRotated;
}

// Returns the row's scale. `room` holds the rotated values until it is known.
template <bool kFloat8, class T>
[[gnu::flatten, gnu::noinline]] float quantise_row(const T* row, int64_t depth, Smoothing how,
                                                   float share, float* room, uint8_t* out) {
  Ints peak{};
  for_each_block(row, depth, how.factors, [&](int64_t first, Floats(&x)[kVectors]) {
    prefetch(row, Place<kVectors>{first}, depth);
    if (how.direction) {
#pragma GCC unroll 16
      for (int k = 0; k < kVectors; ++k) x[k] -= load(how.direction + first + k * kLanes) * share;
    }
    mix_lanes(x, std::make_integer_sequence<int, kLanes>{});
    mix_vectors(x);
    Ints block_peak{};
#pragma GCC unroll 16
    for (int k = 0; k < kVectors; ++k) {
      store(room + first + k * kLanes, x[k]);
      block_peak = larger_size(block_peak, x[k]);
    }
    peak = block_peak > peak ? block_peak : peak;
  });
  const auto largest = [](Floats a, Floats b) { return Floats(larger_size(Ints(a), b)); };
  const Scale scale = scale_for(Ints(splat(fold_lanes(Floats(peak), largest))), kFloat8);
  const int64_t end = in_blocks(depth);
#pragma GCC unroll 4
  for (int64_t i = 0; i < end; i += kLanes) {
    store_rounded<kFloat8>(out + i, load(room + i) * scale.forward);
  }
  return scale.back[0];
}

// A matrix whose columns are to be quantised. `shares` is null, or has one for each of them.
struct Columns : DenseRows {
  Smoothing how;
  const float* shares;
  int64_t ahead;  // How far a later tile's elements lie from this one's.
};

// Rotates the block of rows from `top`, in `width` <= kTile columns from `left`, and calls
// `take(row, column, lanes, vectors)` with eight rows at a time: `row`, `row + 8` and so on.
template <bool kWhole, class T, class Take>
void rotate_tile(const Columns& matrix, int64_t top, int64_t left, int64_t width, Take take) {
  alignas(64) float room[kRotated][kTile];
  const int64_t stride = matrix.stride, height = matrix.rows - top, ahead = matrix.ahead;
  const float *const factors = matrix.how.factors, *const direction = matrix.how.direction;
  const T* const corner = static_cast<const T*>(matrix.data) + top * stride + left;
  for (int row = 0; row < kRotated; row += 8) {
    for_each_vector(0, kWhole ? kTile : width, [&](int64_t i, int n) {
      Floats x[8];
#pragma GCC unroll 8
      for (int k = 0; k < 8; ++k) {
        x[k] = Floats{};
        if (kWhole || row + k < height) {
          const T* const from = corner + (row + k) * stride;
          // The processor follows few streams by itself, and here there are 64.
          if (kWhole && i * sizeof(T) % 64 == 0) fetch_later(from + i, ahead);
          x[k] = load(from + i, n) * factors[top + row + k];
        }
      }
      if (direction) {
        const Floats shares = load(matrix.shares + left + i, n);
#pragma GCC unroll 8
        for (int k = 0; k < 8; ++k) x[k] -= shares * direction[top + row + k];
      }
      mix_vectors(x);
#pragma GCC unroll 8
      for (int k = 0; k < 8; ++k) store(&room[row + k][i], x[k]);
    });
  }
  for (int row = 0; row < 8; ++row) {
    for_each_vector(0, kWhole ? kTile : width, [&](int64_t i, int n) {
      Floats x[8];
#pragma GCC unroll 8
      for (int k = 0; k < 8; ++k) x[k] = load(&room[row + 8 * k][i]);
      mix_vectors(x);
      take(top + row, left + i, n, x);
    });
  }
}

// The part of a matrix that one task rotates.
struct Area {
  int64_t top, bottom, left, right;
};

template <class T, class Take>
[[gnu::flatten, gnu::noinline]] void rotate_area(const Columns& matrix, const Area& area,
                                                 Take take) {
  for (int64_t top = area.top; top < area.bottom; top += kRotated) {
    int64_t left = area.left;
    for (; top + kRotated <= matrix.rows && left + kTile <= area.right; left += kTile) {
      rotate_tile<true, T>(matrix, top, left, kTile, take);
    }
    for (; left < area.right; left += kTile) {
      rotate_tile<false, T>(matrix, top, left, min(kTile, area.right - left), take);
    }
  }
}

// Adds the area's part of each column's share to `sums`, which is padded to whole vectors.
template <class T>
[[gnu::flatten, gnu::noinline]] void add_shares(const Columns& matrix, const Area& area,
                                                float* sums) {
  for (int64_t row = area.top; row < min(area.bottom, matrix.rows); ++row) {
    const T* const from = static_cast<const T*>(matrix.data) + row * matrix.stride;
    const Floats weight = splat(matrix.how.factors[row] * matrix.how.direction[row] * kRotated);
    for_each_vector(area.left, area.right, [&](int64_t i, int n) {
      prefetch(from, Place<1>{i}, matrix.stride);
      store(sums + i, multiply_add(load(from + i, n), weight, load(sums + i)));
    });
  }
}

template <bool kFloat8>
auto writer(const float* scales, uint8_t* bytes, int64_t columns) {
  return [=](int64_t row, int64_t column, int n, const Floats(&x)[8]) {
    const Floats scale = load(scales + column);
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k) {
      store_rounded<kFloat8>(bytes + (row + 8 * k) * columns + column, x[k] * scale, n);
    }
  };
}

// Quantises a tile's width of whole columns. `room` holds them, rotated, until they have scales.
template <bool kFloat8, class T>
[[gnu::flatten, gnu::noinline]] void quantise_held(const Columns& matrix, int64_t left, float* room,
                                                   const Quantised& out) {
  const int64_t columns = matrix.columns, depth = in_blocks(matrix.rows);
  const int64_t width = min(kTile, columns - left);
  alignas(64) float sizes[kTile] = {};
  float* const peaks = sizes;
  const auto hold = [=](int64_t row, int64_t column, int, const Floats(&x)[8]) {
    Ints peak = Ints(load(peaks + (column - left)));
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k) {
      store(room + (row + 8 * k) * kTile + (column - left), x[k]);
      peak = larger_size(peak, x[k]);
    }
    store(peaks + (column - left), Floats(peak));
  };
  rotate_area<T>(matrix, Area{0, depth, left, left + width}, hold);
  alignas(64) float scales[kTile];
  for_each_vector(0, width, [&](int64_t i, int n) {
    const Scale scale = scale_for(Ints(load(peaks + i)), kFloat8);
    store(scales + i, scale.forward);
    store(out.scales + left + i, scale.back, n);
  });
  uint8_t* to = out.bytes + left;
  for (int64_t row = 0; row < depth; ++row, room += kTile, to += columns) {
    fetch_later(to, kRotated / 2 * columns);
    const auto write = [&](int64_t i, int n) {
      store_rounded<kFloat8>(to + i, load(room + i) * load(scales + i), n);
    };
    width == kTile ? for_each_vector(0, kTile, write) : for_each_vector(0, width, write);
  }
}

}  // namespace

void quantise_rows(const DenseRows& matrix, const Smoothing& smoothing, const Quantised& out,
                   int threads) {
  const int64_t depth = in_blocks(matrix.columns);
  threads = threads_for(double(matrix.rows) * depth, threads);
  const Buffer<float> vectors(2 * depth), rooms(threads * depth);
  const Smoothing how = with_signs(smoothing, matrix.columns, vectors.data());
  with_type(matrix.type, [&](auto type) {
    using T = decltype(type);
    const auto quantise = out.is_float8 ? quantise_row<true, T> : quantise_row<false, T>;
    const int64_t step = divide_up(kTaskSize, depth);
    parallel_ranges(matrix.rows, step, threads, [&](int64_t begin, int64_t end) {
      float* const room = &rooms[thread_number() % threads * depth];
      for (int64_t i = begin; i < end; ++i) {
        const T* const row = static_cast<const T*>(matrix.data) + i * matrix.stride;
        const float share =
            how.direction ? out.shares[i] = share_of_row(row, matrix.columns, how) : 0;
        out.scales[i] = quantise(row, matrix.columns, how, share, room, out.bytes + i * depth);
      }
    });
  });
}

// Columns that no cache holds, or too few to give each thread its own, are cut into bands. Those
// are rotated twice: for their scales, and for their values. The bits are the same either way.
void quantise_columns(const DenseRows& matrix, const Smoothing& smoothing, const Quantised& out,
                      int threads) {
  const int64_t columns = matrix.columns, width = padded(columns), depth = in_blocks(matrix.rows);
  const int64_t band = in_blocks(divide_up(depth, kMostBands)), bands = divide_up(depth, band);
  const int64_t strips = divide_up(columns, kStrip);
  threads = threads_for(double(depth) * columns, threads);
  const Buffer<float> vectors(2 * depth), parts(bands * width), scales(width);
  const int64_t tiles = divide_up(columns, kTile);
  const bool is_held = depth <= kLongestHeld && tiles >= threads;
  const Columns source{matrix, with_signs(smoothing, matrix.rows, vectors.data()), out.shares,
                       is_held ? kRotated / 2 * matrix.stride : 2 * kTile};
  const auto area_of = [&](int64_t task) {
    const int64_t top = task / strips * band, left = task % strips * kStrip;
    return Area{top, min(depth, top + band), left, min(columns, left + kStrip)};
  };
  const auto rotate = [&](int64_t task, auto take) {
    with_type(matrix.type,
              [&](auto type) { rotate_area<decltype(type)>(source, area_of(task), take); });
  };
  // Each band has its own part of a result for every column, which starts at zero.
  const auto fill_parts = [&](auto fill) {
    __builtin_memset(parts.data(), 0, bands * width * sizeof(float));
    parallel_for(bands * strips, threads,
                 [&](int64_t task) { fill(task, &parts[task / strips * width]); });
  };

  if (smoothing.direction) {
    fill_parts([&](int64_t task, float* own) {
      with_type(matrix.type,
                [&](auto type) { add_shares<decltype(type)>(source, area_of(task), own); });
    });
    for_each_vector(0, columns, [&](int64_t i, int n) {
      Floats share{};
      for (int64_t k = 0; k < bands; ++k) share += load(&parts[k * width + i]);
      store(out.shares + i, share, n);
    });
  }
  if (is_held) {
    const Buffer<float> rooms(threads * depth * kTile);
    return with_type(matrix.type, [&](auto type) {
      using T = decltype(type);
      const auto quantise = out.is_float8 ? quantise_held<true, T> : quantise_held<false, T>;
      parallel_for(tiles, threads, [&](int64_t tile) {
        quantise(source, tile * kTile, &rooms[thread_number() % threads * depth * kTile], out);
      });
    });
  }
  fill_parts([&](int64_t task, float* own) {
    rotate(task, [=](int64_t, int64_t column, int, const Floats(&x)[8]) {
      Ints peak = Ints(load(own + column));
#pragma GCC unroll 8
      for (const Floats& vector : x) peak = larger_size(peak, vector);
      store(own + column, Floats(peak));
    });
  });
  for_each_vector(0, columns, [&](int64_t i, int n) {
    Ints peak{};
    for (int64_t k = 0; k < bands; ++k) peak = larger_size(peak, load(&parts[k * width + i]));
    const Scale scale = scale_for(peak, out.is_float8);
    store(&scales[i], scale.forward);
    store(out.scales + i, scale.back, n);
  });
  parallel_for(bands * strips, threads, [&](int64_t task) {
    out.is_float8 ? rotate(task, writer<true>(scales.data(), out.bytes, columns))
                  : rotate(task, writer<false>(scales.data(), out.bytes, columns));
  });
}

}  // namespace halfwise::HALFWISE_TARGET
