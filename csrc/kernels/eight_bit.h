// What surrounds a product of 8-bit matrices. The reference describes the arithmetic.
#pragma once

#include "kernels.h"

namespace halfwise {

// Each row is dense, and starts `stride` elements after the one before.
struct DenseRows {
  Type type;
  const void* data;
  int64_t rows, columns, stride;
};

// A row is multiplied by `factors`, and then loses its share of the unit vector `direction`.
// Either may be null.
struct Smoothing {
  const float *factors, *direction;
};

// The bytes are int8, or else float8 E4M3. The dimension that is rotated is padded to whole blocks.
struct Quantised {
  bool is_float8;
  uint8_t* bytes;
  float* scales;
  float* shares;  // Only with a direction.
};

// What `Quantised` holds for each row of an operand. Both operands have shares, or neither.
struct Scaling {
  const float *scales, *shares;
};

HALFWISE_KERNEL(sum_squares, const DenseRows& matrix, float* row_squares, float* column_squares,
                float* column_sums, int threads);

HALFWISE_KERNEL(balance, const float* left_squares, const float* right_squares,
                const float* left_sums, int64_t count, float* left_factors, float* right_factors,
                float* direction);

// Each row is smoothed, rotated and given a scale.
HALFWISE_KERNEL(quantise_rows, const DenseRows& matrix, const Smoothing& smoothing,
                const Quantised& out, int threads);

// The same for each column. Nothing is transposed.
HALFWISE_KERNEL(quantise_columns, const DenseRows& matrix, const Smoothing& smoothing,
                const Quantised& out, int threads);

// The sums are int32, or else float32. A float32 `out` may be the same memory. `bias` may be null.
HALFWISE_KERNEL(rescale, const void* sums, bool are_integers, int64_t rows, int64_t columns,
                const Scaling& left, const Scaling& right, const float* bias, Type type, void* out,
                int threads);

}  // namespace halfwise
