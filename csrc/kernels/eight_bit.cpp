// The factors that smooth an 8-bit product's operands, and the scaling of its result.
#include "kernels/eight_bit.h"
#include "kernels/work.h"
#include "simd/math.h"
#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// The rows in a task, and the most tasks. Each has its own sums for every column.
constexpr int64_t kLeastBand = 64, kMostBands = 64;

template <int kRows, class T>
[[gnu::flatten, gnu::noinline]] void add_rows(const T* first, int64_t columns, int64_t stride,
                                              float* row_squares, float* squares, float* sums) {
  Floats of_rows[kRows] = {};
  for_each_vector(0, columns, [&](int64_t i, int n) {
    Floats square{}, sum{};
#pragma GCC unroll 4
    for (int k = 0; k < kRows; ++k) {
      prefetch(first + k * stride, Place<1>{i}, kRows * stride);
      const Floats x = load(first + k * stride + i, n);
      of_rows[k] = multiply_add(x, x, of_rows[k]);
      square = multiply_add(x, x, square);
      sum += x;
    }
    store(squares + i, load(squares + i) + square);
    store(sums + i, load(sums + i) + sum);
  });
  for (int k = 0; k < kRows; ++k) row_squares[k] = add_lanes(of_rows[k]);
}

template <bool kIntegers, class T>
[[gnu::flatten, gnu::noinline]] void rescale_row(const float* sums, int64_t columns, float scale,
                                                 float share, Scaling right, const float* bias,
                                                 T* out) {
  for_each_place(0, columns, [&](auto at) {
    prefetch(sums, at);
    const auto exact = at.read([=](int64_t i, int n) {
      const Ints bits = load_bits<Ints>(sums + i, n);
      return kIntegers ? __builtin_convertvector(bits, Floats) : Floats(bits);
    });
    auto product = exact * scale * load(right.scales, at);
    if (right.shares) product = product + load(right.shares, at) * share;
    store(out, at, bias ? product + load(bias, at) : product);
  });
}

}  // namespace

void sum_squares(const DenseRows& matrix, float* row_squares, float* column_squares,
                 float* column_sums, int threads) {
  const int64_t columns = matrix.columns, stride = matrix.stride, width = padded(columns);
  const int64_t band = kLeastBand * divide_up(matrix.rows, kLeastBand * kMostBands);
  const int64_t bands = divide_up(matrix.rows, band);
  const Buffer<float> parts(2 * bands * width);
  threads = threads_for(double(matrix.rows) * columns, threads);
  with_type(matrix.type, [&](auto type) {
    const auto* const data = static_cast<const decltype(type)*>(matrix.data);
    parallel_ranges(matrix.rows, band, threads, [&](int64_t i, int64_t end) {
      float *const squares = &parts[2 * (i / band) * width], *const sums = squares + width;
      __builtin_memset(squares, 0, 2 * width * sizeof(float));
      for (; i + 4 <= end; i += 4) {
        add_rows<4>(data + i * stride, columns, stride, row_squares + i, squares, sums);
      }
      for (; i < end; ++i) {
        add_rows<1>(data + i * stride, columns, stride, row_squares + i, squares, sums);
      }
    });
  });
  for_each_vector(0, columns, [&](int64_t i, int n) {
    Floats square{}, sum{};
    for (int64_t k = 0; k < bands; ++k) {
      square += load(&parts[2 * k * width + i]);
      sum += load(&parts[(2 * k + 1) * width + i]);
    }
    store(column_squares + i, square, n);
    store(column_sums + i, sum, n);
  });
}

void balance(const float* left_squares, const float* right_squares, const float* left_sums,
             int64_t count, float* left_factors, float* right_factors, float* direction) {
  Floats zeros{};  // Or NaN, if any square is not finite.
  for_each_vector(0, count, [&](int64_t i, int n) {
    zeros += load(left_squares + i, n) * 0.f + load(right_squares + i, n) * 0.f;
  });
  const bool is_finite = add_lanes(zeros) == 0;
  Floats mean_squares{};
  for_each_vector(0, count, [&](int64_t i, int n) {
    const auto size = [=](const float* squares) {
      return is_finite ? square_root(square_root(load(squares + i, n) + 0x1p-100f)) : splat(1);
    };
    const Floats left = size(left_squares), right = size(right_squares);
    store(left_factors + i, right / left, n);
    store(right_factors + i, left / right, n);
    const Floats mean = load(left_sums + i, n) * (right / left);
    store(direction + i, mean, n);
    mean_squares += mean * mean;
  });
  const float squares = add_lanes(mean_squares);
  const bool has_direction = is_finite && squares > 0x1p-80f && squares < __builtin_inff();
  const Floats length = square_root(splat(squares));
  for_each_vector(0, count, [&](int64_t i, int n) {
    store(direction + i, has_direction ? load(direction + i, n) / length : Floats{}, n);
  });
}

void rescale(const void* sums, bool are_integers, int64_t rows, int64_t columns,
             const Scaling& left, const Scaling& right, const float* bias, Type type, void* out,
             int threads) {
  threads = threads_for(double(rows) * columns, threads);
  with_type(type, [&](auto result) {
    using T = decltype(result);
    const auto scale = are_integers ? rescale_row<true, T> : rescale_row<false, T>;
    parallel_ranges(rows, divide_up(kTaskSize, columns), threads, [&](int64_t i, int64_t end) {
      for (; i < end; ++i) {
        scale(static_cast<const float*>(sums) + i * columns, columns, left.scales[i],
              left.shares ? left.shares[i] : 0, right, bias, static_cast<T*>(out) + i * columns);
      }
    });
  });
}

}  // namespace halfwise::HALFWISE_TARGET
