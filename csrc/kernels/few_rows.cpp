// Each weight is used too few times to be worth packing, so this only has to keep up with memory.
//
// The order of a sum depends on neither the number of rows nor that of threads.
#include "kernels/few_rows.h"
#include "kernels/work.h"
#include "simd/math.h"
#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

constexpr int kLines = 4;  // Lines of the weight that are read side by side.
constexpr int kMostRows = kLanes == 16 ? 4 : 2;
constexpr int64_t kWidestBlock = 4096;

template <class T>
struct Product {
  const float* rows;
  const T *weight, *bias;
  T* out;
  int64_t count, depth, columns;

  // Columns `column` and on are each one line of the weight.
  template <int kRows>
  [[gnu::flatten]] void dots(int64_t row, int64_t column) const {
    const T* lines[kLines];
    for (int j = 0; j < kLines; ++j) lines[j] = weight + min(column + j, columns - 1) * depth;
    Floats sums[kRows][kLines] = {};
    for_each_vector(0, depth, [&](int64_t k, int n) {
#pragma GCC unroll 4
      for (int j = 0; j < kLines; ++j) {
        prefetch(lines[j], Place<1>{k}, 2 * kLines * depth);
        const Floats w = load(lines[j] + k, n);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          sums[i][j] = multiply_add(load(rows + (row + i) * depth + k, n), w, sums[i][j]);
        }
      }
    });
    for (int i = 0; i < kRows; ++i) {
      for (int j = 0; j < kLines && column + j < columns; ++j) {
        const float shift = bias ? load_one(bias + column + j) : 0.f;
        store_one(out + (row + i) * columns + column + j, add_lanes(sums[i][j]) + shift);
      }
    }
  }

  void by_columns(int64_t begin, int64_t end) const {
    for (int64_t column = begin; column < end; column += kLines) {
      int64_t row = 0;
      for (; row + kMostRows <= count; row += kMostRows) dots<kMostRows>(row, column);
      for (; row + 2 <= count; row += 2) dots<2>(row, column);
      if (row < count) dots<1>(row, column);
    }
  }

  // Adds lines `k` and on of the weight, each scaled by one value of a row, to that row's sums.
  template <int kCount>
  [[gnu::flatten]] void add_lines(int64_t row, int64_t k, int64_t begin, int64_t end,
                                  float* sums) const {
    Floats scales[kCount];
    for (int j = 0; j < kCount; ++j) scales[j] = splat(rows[row * depth + k + j]);
    const T* const first = weight + k * columns;
    const int64_t stride = columns;
    for_each_vector(begin, end, [&](int64_t column, int n) {
      Floats sum{};
#pragma GCC unroll 4
      for (int j = 0; j < kCount; ++j) {
        prefetch(first + j * stride, Place<1>{column}, 2 * kLines * stride);
        sum = multiply_add(load(first + j * stride + column, n), scales[j], sum);
      }
      store(sums + column, load(sums + column, n) + sum, n);
    });
  }

  void by_depth(int64_t begin, int64_t end, float* sums) const {
    const auto sums_of = [&](int64_t row) { return sums + row * padded(columns); };
    for (int64_t row = 0; row < count; ++row) {
      __builtin_memset(sums_of(row) + begin, 0, (end - begin) * sizeof(float));
    }
    int64_t k = 0;
    for (; k + kLines <= depth; k += kLines) {
      for (int64_t row = 0; row < count; ++row) add_lines<kLines>(row, k, begin, end, sums_of(row));
    }
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t last = k; last < depth; ++last)
        add_lines<1>(row, last, begin, end, sums_of(row));
      for_each_vector(begin, end, [&](int64_t column, int n) {
        const Floats sum = load(sums_of(row) + column, n);
        store(out + row * columns + column, bias ? sum + load(bias + column, n) : sum, n);
      });
    }
  }
};

}  // namespace

void few_rows(const Span& rows, const FewRowsWeight& weight, void* out, int threads) {
  with_half(weight.type, [&](auto half) {
    using T = decltype(half);
    const Buffer<float> wide(rows.size);
    const Buffer<T> rounded(rows.size);
    const T* source = static_cast<const T*>(rows.data);
    if (rows.type == Type::kFloat32) {
      convert(static_cast<const float*>(rows.data), rounded.data(), rows.size);
      source = rounded.data();
    }
    convert(source, wide.data(), rows.size);

    const int64_t depth = weight.depth, columns = weight.columns, count = rows.size / depth;
    const Product<T> product{wide.data(),
                             static_cast<const T*>(weight.data),
                             static_cast<const T*>(weight.bias),
                             static_cast<T*>(out),
                             count,
                             depth,
                             columns};
    threads = threads_for(double(depth) * columns, threads);
    const int64_t step = min(kWidestBlock, padded(divide_up(columns, threads)));
    const Buffer<float> sums(weight.by_columns ? 0 : count * padded(columns));
    parallel_ranges(columns, step, threads, [&](int64_t begin, int64_t end) {
      weight.by_columns ? product.by_columns(begin, end)
                        : product.by_depth(begin, end, sums.data());
    });
  });
}

}  // namespace halfwise::HALFWISE_TARGET
