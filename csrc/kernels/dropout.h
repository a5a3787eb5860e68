// Dropout's mask.
#pragma once

#include "kernels.h"

namespace halfwise {

// The state of a Mersenne Twister, as PyTorch's CPU generator saves it.
struct Twister {
  uint64_t seed;
  int32_t left, seeded;
  uint64_t next, words[624];
};

HALFWISE_KERNEL(draw_mask, Twister* twister, double chance, uint8_t* out, int64_t count);
// `limit` is the chance of a 1, times 2^30.
HALFWISE_KERNEL(hash_mask, int64_t seed, int64_t limit, uint8_t* out, int64_t count, int threads);
HALFWISE_KERNEL(apply_mask, const Span& input, const uint8_t* keep, float scale, void* out,
                int threads);

}  // namespace halfwise
