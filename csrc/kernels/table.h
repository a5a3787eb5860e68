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
void attention_forward(const Attention& problem, const Heads& out, int threads);
void attention_backward(const Attention& problem, const Heads& grad, const AttentionGrads& out,
                        int threads);
void lstm_forward(const Lstm& lstm, const void* inputs, const float* bias, void* out,
                  void* old_states, int threads);
void lstm_backward(const Lstm& lstm, const void* grad, void* gate_grads, int threads);
void max_pool_forward(const Pool& pool, const void* input, void* out, uint16_t* choices,
                      int threads);
void max_pool_backward(const Pool& pool, const void* grad, const uint16_t* choices, void* out,
                       int threads);
void transpose(const void* input, int64_t batch, int64_t rows, int64_t columns, void* out,
               int threads);
void gelu(const Span& input, bool tanh_form, const void* grad, void* out, int threads);
void draw_mask(Twister& twister, double chance, uint8_t* out, int64_t count);
void apply_mask(const Span& input, const uint8_t* keep, float scale, void* out, int threads);
void norms(const Span* spans, int64_t count, double* out, int threads);
void adam(const Update& update, const Adam& options, int threads);
void sgd(const Update& update, const Sgd& options, int threads);

extern const Kernels kKernels;

}  // namespace halfwise::HALFWISE_TARGET
