// The recurrence of an LSTM. The products that do not depend on time are the caller's.
//
// Sequences do not affect each other, so a task takes a few of them through every step.
#include "kernels/lstm.h"
#include "kernels/tiles.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

constexpr int64_t kMostSequences = 8 * kTileRows;

// Calls `body(scratch, first sequence, first row, count)` for each step of each task.
template <class LayOut, class Body>
void for_each_step(const Lstm& lstm, bool reverse, int threads, LayOut lay_out, Body body) {
  const int64_t batch = lstm.first[1];
  threads = threads_for(4.0 * lstm.first[lstm.steps] * lstm.hidden, threads);
  const int64_t tasks = divide_up(batch, threads * kMostSequences) * threads;
  const int64_t share = divide_up(batch, tasks);
  const auto run = [&](const auto& scratch, int64_t task) {
    const int64_t sequence = task * share;
    for (int64_t i = 0; i < lstm.steps; ++i) {
      const int64_t step = reverse ? lstm.steps - 1 - i : i, row = lstm.first[step] + sequence;
      const int64_t count = min(share, lstm.first[step + 1] - row);
      if (count > 0) body(scratch, sequence, row, count);
    }
  };
  parallel_with_room(divide_up(batch, share), threads, lay_out, run);
}

// The four gates are work enough for the processor, and a larger pack would spill.
template <class Body>
void for_each_unit(int64_t hidden, Body body) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= hidden; i += 2 * kLanes) body(Place<2>{i});
  for (; i < hidden; i += kLanes) body(Place<1>{i, int(min(kLanes, hidden - i))});
}

template <int N>
struct Cell {
  Curve<N> input, forget, candidate, output, squashed;
  Pack<N> value;

  // `gate(k)` is the k-th gate before its activation.
  template <class Gate>
  Cell(Gate gate, const Pack<N>& old)
      : input(sigmoid(gate(0))),
        forget(sigmoid(gate(1))),
        candidate(hyperbolic_tangent(gate(2))),
        output(sigmoid(gate(3))) {
    value = forget.value * old + input.value * candidate.value;
    squashed = hyperbolic_tangent(value);
  }
};

// One sequence's share of each array, at one step.
template <class T>
struct Step {
  int64_t hidden;
  T* gates;
  float *old_cell, *state, *cell;

  Step(const Lstm& lstm, int64_t sequence, int64_t row)
      : hidden(lstm.hidden),
        gates(static_cast<T*>(lstm.gates) + row * 4 * hidden),
        old_cell(lstm.old_cells + row * hidden),
        state(lstm.state + sequence * hidden),
        cell(lstm.cell + sequence * hidden) {}
};

template <class T>
[[gnu::flatten, gnu::noinline]] void advance(const Step<T> step, const float* sums, const T* inputs,
                                             const float* bias, T* out) {
  for_each_unit(step.hidden, [&](auto at) {
    const auto gate = [&](int k) {
      const int64_t offset = k * step.hidden;
      const auto x = load(sums + offset, at) + load(inputs + offset, at) + load(bias + offset, at);
      store(step.gates + offset, at, x);
      prefetch(inputs + offset, at, 4 * step.hidden);
      prefetch(step.gates + offset, at, 4 * step.hidden);
      return x;
    };
    const auto old = load(step.cell, at);
    const Cell cell(gate, old);
    const auto state = cell.output.value * cell.squashed.value;
    store(step.old_cell, at, old);
    store(step.cell, at, cell.value);
    store(step.state, at, state);
    store(out, at, state);
  });
}

template <class T>
[[gnu::flatten, gnu::noinline]] void retreat(const Step<T> step, const T* grad, T* out) {
  for_each_unit(step.hidden, [&](auto at) {
    const auto old = load(step.old_cell, at);
    const auto gate = [&](int k) {
      prefetch(step.gates + k * step.hidden, at, 4 * step.hidden);
      prefetch(out + k * step.hidden, at, 4 * step.hidden);
      return load(step.gates + k * step.hidden, at);
    };
    const Cell cell(gate, old);
    const auto state_grad = load(step.state, at) + load(grad, at);
    const auto cell_grad =
        load(step.cell, at) + state_grad * cell.output.value * cell.squashed.slope;
    store(out, at, cell_grad * cell.candidate.value * cell.input.slope);
    store(out + step.hidden, at, cell_grad * old * cell.forget.slope);
    store(out + 2 * step.hidden, at, cell_grad * cell.input.value * cell.candidate.slope);
    store(out + 3 * step.hidden, at, state_grad * cell.squashed.value * cell.output.slope);
    store(step.cell, at, cell_grad * cell.forget.value);
  });
}

struct Scratch {
  Sums operands, sums;
};

template <class T, bool kPairs>
void forward(const Lstm& lstm, const T* inputs, const float* bias, T* out, T* old_states,
             int threads) {
  const int64_t hidden = lstm.hidden, gates = 4 * hidden, depth = words_for<kPairs>(hidden);
  const Buffer<float> packed(Right::size(depth, gates));
  const Right weight{packed.data(), depth};
  pack_columns<kPairs>(static_cast<const T*>(lstm.weight), hidden, hidden, gates, weight);
  const auto lay_out = [&](Room& room) {
    return Scratch{room.sums(kMostSequences, depth), room.sums(kMostSequences, gates)};
  };
  const auto run = [&](const Scratch& s, int64_t sequence, int64_t row, int64_t count) {
    convert(lstm.state + sequence * hidden, old_states + row * hidden, count * hidden);
    for (int64_t i = 0; i < count; ++i) {
      to_words<kPairs>(old_states + (row + i) * hidden, hidden, s.operands.row(i));
    }
    multiply<kPairs>(s.operands.as_left(), weight, count, depth, gates, s.sums);
    for (int64_t i = 0; i < count; ++i) {
      advance(Step<T>(lstm, sequence + i, row + i), s.sums.row(i), inputs + (row + i) * gates, bias,
              out + (row + i) * hidden);
    }
  };
  for_each_step(lstm, lstm.reverse, threads, lay_out, run);
}

template <class T, bool kPairs>
void backward(const Lstm& lstm, const T* grad, T* gate_grads, int threads) {
  const int64_t hidden = lstm.hidden, gates = 4 * hidden, depth = words_for<kPairs>(gates);
  const Buffer<float> packed(Right::size(depth, hidden));
  const Right weight{packed.data(), depth};
  pack_rows<kPairs>(static_cast<const T*>(lstm.weight), hidden, gates, hidden, weight);
  const auto lay_out = [&](Room& room) {
    return Scratch{room.sums(kMostSequences, depth), room.sums(kMostSequences, hidden)};
  };
  const auto run = [&](const Scratch& s, int64_t sequence, int64_t row, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      T* const out = gate_grads + (row + i) * gates;
      retreat(Step<T>(lstm, sequence + i, row + i), grad + (row + i) * hidden, out);
      to_words<kPairs>(out, gates, s.operands.row(i));
    }
    multiply<kPairs>(s.operands.as_left(), weight, count, depth, hidden, s.sums);
    for (int64_t i = 0; i < count; ++i) {
      convert(s.sums.row(i), lstm.state + (sequence + i) * hidden, hidden);
    }
  };
  for_each_step(lstm, !lstm.reverse, threads, lay_out, run);
}

}  // namespace

void lstm_forward(const Lstm& lstm, const void* inputs, const float* bias, void* out,
                  void* old_states, int threads) {
  with_words(lstm.type, [&](auto half, auto pairs) {
    using T = decltype(half);
    forward<T, decltype(pairs)::value>(lstm, static_cast<const T*>(inputs), bias,
                                       static_cast<T*>(out), static_cast<T*>(old_states), threads);
  });
}

void lstm_backward(const Lstm& lstm, const void* grad, void* gate_grads, int threads) {
  with_words(lstm.type, [&](auto half, auto pairs) {
    using T = decltype(half);
    backward<T, decltype(pairs)::value>(lstm, static_cast<const T*>(grad),
                                        static_cast<T*>(gate_grads), threads);
  });
}

}  // namespace halfwise::HALFWISE_TARGET
