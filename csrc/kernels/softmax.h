// Softmax of a half tensor that is dense and not empty.
#pragma once

#include "kernels.h"

namespace halfwise {

// The input is (outer, size, inner), and the softmax runs along `size`.
struct Softmax {
  Type type;
  const void* input;
  int64_t outer, size, inner;
  float scale;  // One over the temperature.
  bool log;
  bool float32_result;  // Its gradient is float32 too.
};

HALFWISE_KERNEL(softmax_forward, const Softmax& problem, void* out, int threads);
HALFWISE_KERNEL(softmax_backward, const Softmax& problem, const void* grad, void* out, int threads);

}  // namespace halfwise
