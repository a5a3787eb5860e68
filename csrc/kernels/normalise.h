// The norms of a half tensor that is dense and not empty. That of a `RowNorm` may be float32.
#pragma once

#include "kernels.h"

namespace halfwise {

// What all norms have. Forward writes `mean` and `rstd`, and backward reads them.
struct Norm {
  Type type;
  const void* input;
  const float* weight;  // May be null, as may a bias.
  float *mean, *rstd;
};

// Each is null unless it is wanted.
struct NormGrads {
  void* input;
  float *weight, *bias;
};

// Layer norm, or RMS norm if `mean` is null. The input is (rows, width).
struct RowNorm : Norm {
  int64_t rows, width;
};

// The input is (batch, channels, plane), or (batch, plane, channels). The statistics are (batch,
// groups), except that batch norm has 0 groups and one statistic for each channel.
struct ChannelNorm : Norm {
  int64_t batch, channels, plane, groups;
  bool channels_last;
  bool training;  // If not, a batch norm takes the running statistics as constants.
};

// One value for each channel, or both null.
struct Running {
  float *mean, *variance;
  double momentum;
};

HALFWISE_KERNEL(row_norm_forward, const RowNorm& norm, const float* bias, double eps, void* out,
                int threads);
HALFWISE_KERNEL(row_norm_backward, const RowNorm& norm, const void* grad, const NormGrads& out,
                int threads);
HALFWISE_KERNEL(channel_norm_forward, const ChannelNorm& norm, const float* bias, double eps,
                const Running& running, void* out, int threads);
HALFWISE_KERNEL(channel_norm_backward, const ChannelNorm& norm, const void* grad,
                const NormGrads& out, int threads);

}  // namespace halfwise
