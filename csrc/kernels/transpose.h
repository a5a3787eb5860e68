// Transposes of matrices of 16-bit values.
#pragma once

#include "kernels.h"

namespace halfwise {

HALFWISE_KERNEL(transpose, const void* input, int64_t batch, int64_t rows, int64_t columns,
                void* out, int threads);

}  // namespace halfwise
