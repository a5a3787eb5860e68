// A product of half matrices that sums in float32, and gives that sum or rounds it once.
#pragma once

#include "kernels.h"

namespace halfwise {

// One of the strides is 1.
struct Factor {
  const void* data;
  int64_t row_stride, column_stride;
};

struct Product {
  Type type;  // Of the factors and the bias.
  Factor left, right;
  int64_t rows, depth, columns;  // None is zero.
  void* out;
  int64_t out_stride;
};

// `out` is float32.
HALFWISE_KERNEL(wide_product, const Product& problem, bool adds, int threads);

// `out` has the factors' type. `bias` is null, or has a value for each column.
HALFWISE_KERNEL(rounded_product, const Product& problem, const void* bias, int threads);

}  // namespace halfwise
