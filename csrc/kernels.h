// The kernels' arguments, and the table of kernels that each instruction set fills in.
//
// Code built for every instruction set includes this header, so it holds plain data only. The
// linker keeps one copy of an inline function, and that could be the one that needs AVX-512.
#pragma once

#include <cstdint>

namespace halfwise {

enum class Type { kFloat32, kFloat16, kBFloat16 };

// One slice of a gradient, and the row of the table that it belongs to.
struct Hit {
  int64_t row, position;
};

// grad is (outer, count, inner) with unit inner stride; out is (outer, size, inner), contiguous.
struct Take {
  Type type;
  const void* grad;
  int64_t outer_stride, slice_stride;
  const int64_t* index;
  int64_t count;
  int mode;         // A `Mode` of indices.h.
  int64_t padding;  // -1 for none.
  void* out;
  int64_t outer, size, inner;
  // If there is a base, out = base + alpha * sums. It has out's layout, and is other memory.
  const void* base = nullptr;
  float alpha = 1;
  // If there are sources, index i takes slice sources[i] of grad's `slices`, times any weights[i].
  const int64_t* sources = nullptr;
  int64_t slices = 0;
  const float* weights = nullptr;
};

struct CrossEntropy {
  Type type;
  const void* logits;
  int64_t rows, classes, row_stride;
  const int64_t* target;
  const float* weight;  // May be null.
  int64_t ignore_index;
  double smoothing;
};

// With e = exp(logit - peak): the sum of e, and the sum of e without the target's.
struct RowStats {
  float peak, total, others;
};

// The layers take half inputs. Their tensors are dense, and none is empty.

// The input is (outer, size, inner), and the softmax runs along `size`.
struct Softmax {
  Type type;
  const void* input;
  int64_t outer, size, inner;
  float scale;  // One over the temperature.
  bool log;
  bool float32_result;  // Its gradient is float32 too.
};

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

// One direction of one layer. Sequences are packed: step t has rows first[t]..first[t + 1]-1, and
// no more than the step before it. A row of gates is input, forget, cell and output.
struct Lstm {
  Type type;
  const int64_t* first;
  int64_t steps, hidden;
  bool reverse;
  const void* weight;  // (4 hidden, hidden)
  // Forward writes these, and backward reads them: each row's gates before their activations, and
  // the cell that it started from.
  void* gates;
  float* old_cells;
  // (batch, hidden): the state, or its gradient. It is changed in place.
  float *state, *cell;
};

// Each window holds a pixel, and no more than 2^16 places.
struct PoolAxis {
  int64_t size, windows, window, stride, padding;
};

struct Pool {
  Type type;
  int64_t batch, channels;
  PoolAxis down, across;
};

// The state of a Mersenne Twister, as PyTorch's CPU generator saves it.
struct Twister {
  uint64_t seed;
  int32_t left, seeded;
  uint64_t next, words[624];
};

struct Span {
  Type type;
  const void* data;
  int64_t size;
};

enum class Storage {
  kFloat32,
  kWithFloat16Copy,
  kWithBFloat16Copy,
  kStochasticWeight,  // With float32 state.
  kStochasticAll,
};

struct Slot {
  void* weight;
  const void* grad;
  void* copy;
  void* state[2];
  float* step;
  int64_t size;
  Storage storage;
  bool float32_grad;
  uint64_t stream;
};

struct Update {
  const Slot* slots;
  int64_t count;
  float clip;
  uint64_t seed;
};

struct Adam {
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled, maximize;
};

struct Sgd {
  double lr, momentum, weight_decay;
  bool nesterov, maximize;
};

struct Kernels {
  const char* name;
  void (*take_backward)(const Take&, int threads);
  void (*cross_entropy_forward)(const CrossEntropy&, RowStats*, float* losses, int threads);
  void (*cross_entropy_backward)(const CrossEntropy&, const RowStats*, const float* grad_losses,
                                 void* out, int threads);
  void (*softmax_forward)(const Softmax&, void* out, int threads);
  void (*softmax_backward)(const Softmax&, const void* grad, void* out, int threads);
  void (*row_norm_forward)(const RowNorm&, const float* bias, double eps, void* out, int threads);
  void (*row_norm_backward)(const RowNorm&, const void* grad, const NormGrads&, int threads);
  void (*channel_norm_forward)(const ChannelNorm&, const float* bias, double eps, const Running&,
                               void* out, int threads);
  void (*channel_norm_backward)(const ChannelNorm&, const void* grad, const NormGrads&,
                                int threads);
  void (*attention_forward)(const Attention&, const Heads& out, int threads);
  void (*attention_backward)(const Attention&, const Heads& grad, const AttentionGrads&,
                             int threads);
  void (*lstm_forward)(const Lstm&, const void* inputs, const float* bias, void* out,
                       void* old_states, int threads);
  void (*lstm_backward)(const Lstm&, const void* grad, void* gate_grads, int threads);
  void (*max_pool_forward)(const Pool&, const void* input, void* out, uint16_t* choices,
                           int threads);
  void (*max_pool_backward)(const Pool&, const void* grad, const uint16_t* choices, void* out,
                            int threads);
  void (*transpose)(const void* input, int64_t batch, int64_t rows, int64_t columns, void* out,
                    int threads);
  void (*gelu)(const Span& input, bool tanh_form, const void* grad, void* out, int threads);
  void (*draw_mask)(Twister&, double chance, uint8_t* out, int64_t count);
  void (*apply_mask)(const Span& input, const uint8_t* keep, float scale, void* out, int threads);
  void (*norms)(const Span*, int64_t count, double* out, int threads);
  void (*adam)(const Update&, const Adam&, int threads);
  void (*sgd)(const Update&, const Sgd&, int threads);
};

// Tells whether the processor has AVX-512's bfloat16 dot product.
bool multiplies_pairs();

// Returns the `rank`-th best table that this machine can run, or null past the last.
const Kernels* usable_kernels(int rank);

}  // namespace halfwise
