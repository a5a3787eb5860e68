// Optimizer steps.
#pragma once

#include "kernels.h"

namespace halfwise {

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

HALFWISE_KERNEL(adam, const Update& update, const Adam& options, int threads);
HALFWISE_KERNEL(sgd, const Update& update, const Sgd& options, int threads);

}  // namespace halfwise
