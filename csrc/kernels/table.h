// The kernels of one instruction set.
#pragma once

#include "kernels.h"

namespace halfwise::HALFWISE_TARGET {

void take_backward(const Take& take, int threads);
void cross_entropy_forward(const CrossEntropy& problem, RowStats* stats, float* losses,
                           int threads);
void cross_entropy_backward(const CrossEntropy& problem, const RowStats* stats,
                            const float* grad_losses, void* out, int threads);
void softmax_forward(const Softmax& problem, void* out, int threads);
void softmax_backward(const Softmax& problem, const void* grad, void* out, int threads);
void row_norm_forward(const RowNorm& norm, const float* bias, double eps, void* out, int threads);
void row_norm_backward(const RowNorm& norm, const void* grad, const NormGrads& out, int threads);
void channel_norm_forward(const ChannelNorm& norm, const float* bias, double eps,
                          const Running& running, void* out, int threads);
void channel_norm_backward(const ChannelNorm& norm, const void* grad, const NormGrads& out,
                           int threads);
void norms(const Span* spans, int64_t count, double* out, int threads);
void adam(const Update& update, const Adam& options, int threads);
void sgd(const Update& update, const Sgd& options, int threads);

extern const Kernels kKernels;

}  // namespace halfwise::HALFWISE_TARGET
