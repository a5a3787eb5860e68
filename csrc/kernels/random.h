// Counter-based random bits: the same as those of halfwise/kernels/update/random_bits.py.
#pragma once

#include "simd/math.h"

namespace halfwise::HALFWISE_TARGET {

class Random {
 public:
  Random(uint64_t seed, uint64_t stream, int draw) : key_(mix(mix(seed) + 2 * stream + draw)) {}

  // Returns 32 bits for each element from `first` on: MurmurHash3's finaliser, with half of the key
  // put in midway so that no stream is a shifted copy of another.
  Words words(int64_t first) const {
    Words x = Words(lane_numbers()) + uint32_t(first + key_);
    x = (x ^ x >> 16) * 0x85ebca6bu ^ uint32_t(key_ >> 32);
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
  }

 private:
  // The SplitMix64 function.
  static uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t key_;
};

}  // namespace halfwise::HALFWISE_TARGET
