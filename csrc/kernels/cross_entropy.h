// Cross-entropy from logits of any type.
#pragma once

#include "kernels.h"

namespace halfwise {

struct CrossEntropy {
  Type type;
  const void* logits;
  int64_t rows, classes, row_stride;
  const int64_t* target;
  const float* weight;  // May be null.
  int64_t ignore_index;
  double smoothing;
};

// With e = exp(logit - peak): the sum of e, and the sum of e without the target's.
struct RowStats {
  float peak, total, others;
};

HALFWISE_KERNEL(cross_entropy_forward, const CrossEntropy& problem, RowStats* stats, float* losses,
                int threads);
// Only float32 logits may have a gradient of another type.
HALFWISE_KERNEL(cross_entropy_backward, const CrossEntropy& problem, const RowStats* stats,
                const float* grad_losses, Type out_type, void* out, int64_t out_stride,
                int threads);

}  // namespace halfwise
