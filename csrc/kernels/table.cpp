#include "kernels/table.h"

namespace halfwise::HALFWISE_TARGET {

// Constant, so that loading the module runs no code of an instruction set that may be missing.
constexpr Kernels kKernels = {
    HALFWISE_TARGET_NAME,
    take_backward,
    cross_entropy_forward,
    cross_entropy_backward,
    softmax_forward,
    softmax_backward,
    row_norm_forward,
    row_norm_backward,
    channel_norm_forward,
    channel_norm_backward,
    attention_forward,
    attention_backward,
    lstm_forward,
    lstm_backward,
    max_pool_forward,
    max_pool_backward,
    transpose,
    gelu,
    draw_mask,
    apply_mask,
    norms,
    adam,
    sgd,
};

}  // namespace halfwise::HALFWISE_TARGET
