// The L2 norm of each span.
#pragma once

#include "kernels.h"

namespace halfwise {

HALFWISE_KERNEL(norms, const Span* spans, int64_t count, double* out, int threads);

}  // namespace halfwise
