// Max pooling of half images that are dense, channels-last and not empty.
#pragma once

#include "kernels.h"

namespace halfwise {

// Each window holds a pixel, and no more than 2^16 places.
struct PoolAxis {
  int64_t size, windows, window, stride, padding;
};

struct Pool {
  Type type;
  int64_t batch, channels;
  PoolAxis down, across;
};

HALFWISE_KERNEL(max_pool_forward, const Pool& pool, const void* input, void* out, uint16_t* choices,
                int threads);
HALFWISE_KERNEL(max_pool_backward, const Pool& pool, const void* grad, const uint16_t* choices,
                void* out, int threads);

}  // namespace halfwise
