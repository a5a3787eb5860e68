// How each `Storage` reads and writes a weight and its optimizer state as float32.
#pragma once

#include "kernels/random.h"
#include "kernels/update.h"
#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {

struct Float32State {
  float* state[2];

  explicit Float32State(const Slot& slot)
      : state{static_cast<float*>(slot.state[0]), static_cast<float*>(slot.state[1])} {}
  Floats read_state(int k, int64_t i, int n) const { return load(state[k] + i, n); }
  void write_state(int k, int64_t i, int n, Floats x) const { store(state[k] + i, x, n); }
};

struct Plain : Float32State {
  using Weight = float;
  float* weight;

  Plain(const Slot& slot, uint64_t)
      : Float32State(slot), weight(static_cast<float*>(slot.weight)) {}
  Floats read(int64_t i, int n) const { return load(weight + i, n); }
  void write(int64_t i, int n, Floats x) const { store(weight + i, x, n); }
};

template <class Half>
struct WithCopy : Plain {
  Half* copy;

  WithCopy(const Slot& slot, uint64_t seed)
      : Plain(slot, seed), copy(static_cast<Half*>(slot.copy)) {}
  void write(int64_t i, int n, Floats x) const {
    Plain::write(i, n, x);
    store(copy + i, x, n);
  }
};

// Rounds by the low 16 bits of `words`.
inline void store_stochastically(BFloat16* to, Floats x, Words words, int n) {
  store_bits(to, narrow((bits_to_round(x) + (words & 0xffff)) >> 16), n);
}

struct StochasticWeight {
  using Weight = BFloat16;
  BFloat16* weight;
  Random random;

  StochasticWeight(const Slot& slot, uint64_t seed)
      : weight(static_cast<BFloat16*>(slot.weight)), random(seed, slot.stream, 0) {}
  Floats read(int64_t i, int n) const { return load(weight + i, n); }
  void write(int64_t i, int n, Floats x) const {
    store_stochastically(weight + i, x, random.words(i), n);
  }
};

struct StochasticWeightOnly : StochasticWeight, Float32State {
  StochasticWeightOnly(const Slot& slot, uint64_t seed)
      : StochasticWeight(slot, seed), Float32State(slot) {}
};

struct StochasticAll : StochasticWeight {
  BFloat16* state[2];
  Random more_random;

  StochasticAll(const Slot& slot, uint64_t seed)
      : StochasticWeight(slot, seed),
        state{static_cast<BFloat16*>(slot.state[0]), static_cast<BFloat16*>(slot.state[1])},
        more_random(seed, slot.stream, 1) {}
  Floats read_state(int k, int64_t i, int n) const { return load(state[k] + i, n); }
  void write_state(int k, int64_t i, int n, Floats x) const {
    // The first state takes the half of each word that the weight leaves.
    store_stochastically(state[k] + i, x, k ? more_random.words(i) : random.words(i) >> 16, n);
  }
};

// Calls `body` with the one of the above that fits the slot.
template <class Body>
void with_storage(const Slot& slot, uint64_t seed, Body body) {
  switch (slot.storage) {
    case Storage::kFloat32:
      return body(Plain(slot, seed));
    case Storage::kWithFloat16Copy:
      return body(WithCopy<Float16>(slot, seed));
    case Storage::kWithBFloat16Copy:
      return body(WithCopy<BFloat16>(slot, seed));
    case Storage::kStochasticWeight:
      return body(StochasticWeightOnly(slot, seed));
    case Storage::kStochasticAll:
      return body(StochasticAll(slot, seed));
  }
}

}  // namespace halfwise::HALFWISE_TARGET
