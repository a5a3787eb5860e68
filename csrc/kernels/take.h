// Sums of slices by index.
#pragma once

#include "kernels.h"

namespace halfwise {

// One slice of a gradient, and the row of the table that it belongs to.
struct Hit {
  int64_t row, position;
};

// grad is (outer, count, inner) with unit inner stride; out is (outer, size, inner), contiguous.
struct Take {
  Type type;
  const void* grad;
  int64_t outer_stride, slice_stride;
  const int64_t* index;
  int64_t count;
  int mode;         // A `Mode` of indices.h.
  int64_t padding;  // -1 for none.
  void* out;
  int64_t outer, size, inner;
  // If there is a base, out = base + alpha * sums. It has out's layout, and is other memory.
  const void* base = nullptr;
  float alpha = 1;
  // If there are sources, index i takes slice sources[i] of grad's `slices`, times any weights[i].
  const int64_t* sources = nullptr;
  int64_t slices = 0;
  const float* weights = nullptr;
};

HALFWISE_KERNEL(take_backward, const Take& take, int threads);

}  // namespace halfwise
