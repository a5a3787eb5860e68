// An LSTM's recurrence, on half tensors that are dense and not empty.
#pragma once

#include "kernels.h"

namespace halfwise {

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

HALFWISE_KERNEL(lstm_forward, const Lstm& lstm, const void* inputs, const float* bias, void* out,
                void* old_states, int threads);
HALFWISE_KERNEL(lstm_backward, const Lstm& lstm, const void* grad, void* gate_grads, int threads);

}  // namespace halfwise
