// GELU of half values, or its gradient if `grad` is not null.
#pragma once

#include "kernels.h"

namespace halfwise {

HALFWISE_KERNEL(gelu, const Span& input, bool tanh_form, const void* grad, void* out, int threads);

}  // namespace halfwise
