// A product of bfloat16 matrices with a float32 result, which PyTorch lacks on the CPU.
#pragma once

#include "kernels.h"

namespace halfwise {

// One of the strides is 1.
struct Factor {
  const void* data;
  int64_t row_stride, column_stride;
};

struct Product {
  Factor left, right;
  int64_t rows, depth, columns;  // None is zero.
  float* out;
  int64_t out_stride;
  bool adds;
};

HALFWISE_KERNEL(wide_product, const Product& problem, int threads);

}  // namespace halfwise
