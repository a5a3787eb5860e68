// Smooths, rotates and rounds a matrix to 8 bits, along its rows or down its columns.
#include "kernels/eight_bit.h"
#include "kernels/rotation.h"
#include "kernels/work.h"
#include "simd/bytes.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// The columns that are rotated together. A block of them stays in the first cache.
constexpr int64_t kTile = 64;
// The most columns in a task, and the most tasks down a column.
constexpr int64_t kStrip = 1024, kMostBands = 32;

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

int64_t in_blocks(int64_t depth) { return divide_up(depth, kRotated) * kRotated; }

void fill_factors(const float* factors, int64_t depth, float* to) {
  for (int64_t i = 0; i < in_blocks(depth); ++i) {
    to[i] = i >= depth ? 0 : rotation_factor(i) * (factors ? factors[i] : 1);
  }
}

// Returns the row's scale. `room` holds the rotated values until it is known.
template <bool kFloat8, class T>
[[gnu::flatten, gnu::noinline]] float quantise_row(const T* row, int64_t depth,
                                                   const float* factors, float* room,
                                                   uint8_t* out) {
  constexpr int kVectors = kRotated / kLanes;
  Ints peak{};
  const auto rotate = [&](int64_t first, auto read) {
    Floats x[kVectors];
#pragma GCC unroll 16
    for (int k = 0; k < kVectors; ++k) {
      x[k] = read(first + k * kLanes) * load(factors + first + k * kLanes);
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
  };
  int64_t first = 0;
  for (; first + kRotated <= depth; first += kRotated) {
    prefetch(row, Place<kVectors>{first}, depth);
    rotate(first, [=](int64_t i) { return load(row + i); });
  }
  if (first < depth) {
    rotate(first, [=](int64_t i) {
      return i < depth ? load(row + i, int(min(kLanes, depth - i))) : Floats{};
    });
  }
  const auto largest = [](Floats a, Floats b) { return Floats(larger_size(Ints(a), b)); };
  const Scale scale = scale_for(Ints(splat(fold_lanes(Floats(peak), largest))), kFloat8);
  const int64_t end = in_blocks(depth);
#pragma GCC unroll 4
  for (int64_t i = 0; i < end; i += kLanes) {
    store_rounded<kFloat8>(out + i, load(room + i) * scale.forward);
  }
  return scale.back[0];
}

// Rotates the block of rows from `top`, in `width` <= kTile columns from `left`, and calls
// `take(row, column, lanes, vectors)` with eight rows at a time: `row`, `row + 8` and so on.
template <bool kWhole, class T, class Take>
void rotate_tile(const DenseRows& matrix, const float* factors, int64_t top, int64_t left,
                 int64_t width, Take take) {
  alignas(64) float room[kRotated][kTile];
  const int64_t stride = matrix.stride, height = matrix.rows - top;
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
          if (kWhole && i * sizeof(T) % 64 == 0) prefetch(from, Place<1>{i}, 2 * kTile);
          x[k] = load(from + i, n) * factors[top + row + k];
        }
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
[[gnu::flatten, gnu::noinline]] void rotate_area(const DenseRows& matrix, const float* factors,
                                                 const Area& area, Take take) {
  for (int64_t top = area.top; top < area.bottom; top += kRotated) {
    int64_t left = area.left;
    for (; top + kRotated <= matrix.rows && left + kTile <= area.right; left += kTile) {
      rotate_tile<true, T>(matrix, factors, top, left, kTile, take);
    }
    for (; left < area.right; left += kTile) {
      rotate_tile<false, T>(matrix, factors, top, left, min(kTile, area.right - left), take);
    }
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

}  // namespace

void quantise_rows(const DenseRows& matrix, const float* factors, const Quantised& out,
                   int threads) {
  const int64_t depth = in_blocks(matrix.columns);
  threads = threads_for(double(matrix.rows) * depth, threads);
  const Buffer<float> signed_factors(depth), rooms(threads * depth);
  fill_factors(factors, matrix.columns, signed_factors.data());
  with_type(matrix.type, [&](auto type) {
    using T = decltype(type);
    const auto quantise = out.is_float8 ? quantise_row<true, T> : quantise_row<false, T>;
    const int64_t step = divide_up(kTaskSize, depth);
    parallel_ranges(matrix.rows, step, threads, [&](int64_t begin, int64_t end) {
      float* const room = &rooms[thread_number() % threads * depth];
      for (int64_t i = begin; i < end; ++i) {
        out.scales[i] =
            quantise(static_cast<const T*>(matrix.data) + i * matrix.stride, matrix.columns,
                     signed_factors.data(), room, out.bytes + i * depth);
      }
    });
  });
}

// No cache holds whole columns, so they are rotated twice: for their scales, and for their values.
void quantise_columns(const DenseRows& matrix, const float* factors, const Quantised& out,
                      int threads) {
  const int64_t columns = matrix.columns, width = padded(columns), depth = in_blocks(matrix.rows);
  const int64_t band = in_blocks(divide_up(depth, kMostBands)), bands = divide_up(depth, band);
  const int64_t strips = divide_up(columns, kStrip);
  threads = threads_for(double(depth) * columns, threads);
  const Buffer<float> signed_factors(depth), peaks(bands * width), scales(width);
  fill_factors(factors, matrix.rows, signed_factors.data());
  const auto rotate = [&](int64_t task, auto take) {
    const int64_t top = task / strips * band, left = task % strips * kStrip;
    const Area area{top, min(depth, top + band), left, min(columns, left + kStrip)};
    with_type(matrix.type, [&](auto type) {
      rotate_area<decltype(type)>(matrix, signed_factors.data(), area, take);
    });
  };

  __builtin_memset(peaks.data(), 0, bands * width * sizeof(float));
  parallel_for(bands * strips, threads, [&](int64_t task) {
    float* const own = &peaks[task / strips * width];
    rotate(task, [=](int64_t, int64_t column, int, const Floats(&x)[8]) {
      Ints peak = Ints(load(own + column));
#pragma GCC unroll 8
      for (const Floats& vector : x) peak = larger_size(peak, vector);
      store(own + column, Floats(peak));
    });
  });
  for_each_vector(0, columns, [&](int64_t i, int n) {
    Ints peak{};
    for (int64_t k = 0; k < bands; ++k) peak = larger_size(peak, load(&peaks[k * width + i]));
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
