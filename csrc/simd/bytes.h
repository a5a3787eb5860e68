// Vectors of bytes, with as many lanes as a vector of floats.
#pragma once

#include "simd/target.h"

namespace halfwise::HALFWISE_TARGET {

using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// Keeps the last 8 bits of each word.
inline Bytes low_bytes(Words x) {
#if defined(HALFWISE_TARGET_avx512)
  return Bytes(_mm512_cvtepi32_epi8(__m512i(x)));
#else
  // GCC would narrow lane by lane if this were one step.
  return __builtin_convertvector(narrow(x & 0xff), Bytes);
#endif
}

}  // namespace halfwise::HALFWISE_TARGET
