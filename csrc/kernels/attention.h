// Attention on half tensors that are not empty.
#pragma once

#include "kernels.h"

namespace halfwise {

// A tensor of shape (batch, heads, rows, columns), with unit stride along a row.
struct Heads {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
};

struct Attention {
  Type type;
  Heads query, key, value;
  Heads mask;  // Added to the scores. Its data may be null.
  Heads keep;  // Bytes: 0 for a weight that is dropped, else 1. Its data may be null.
  int64_t batch, heads, key_heads, queries, keys, width, value_width;
  float scale, keep_scale;
  bool causal;
};

struct AttentionGrads {
  Heads query, key, value;
};

HALFWISE_KERNEL(attention_forward, const Attention& problem, const Heads& out, int threads);
HALFWISE_KERNEL(attention_backward, const Attention& problem, const Heads& grad,
                const AttentionGrads& out, int threads);

}  // namespace halfwise
