// Adam and SGD: clip, update and half copy in one pass.
//
// No operation here is fused or approximate, so every instruction set gives the same bits, and a
// run can resume on another machine.
#include "kernels/update.h"
#include "kernels/storage.h"
#include "kernels/work.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

template <class Store, int N>
Pack<N> read_state(const Store& store, int k, Place<N> at) {
  prefetch(store.state[k], at);
  return at.read([&](int64_t i, int n) { return store.read_state(k, i, n); });
}

template <class Store, int N>
void write_state(const Store& store, int k, Place<N> at, const Pack<N>& pack) {
  at.write(pack, [&](int64_t i, int n, Floats x) { store.write_state(k, i, n, x); });
}

// A rule takes a pack of weights and gradients, updates their state and returns the new weights.
struct AdamRule {
  float shrink, decay, beta1, rest1, beta2, rest2, eps, step_size, unbias;
  bool near_mean;

  static AdamRule at_step(const Adam& o, double step) {
    const auto bias = [=](double beta) { return -__builtin_expm1(step * __builtin_log(beta)); };
    return {float(o.decoupled ? 1 - o.lr * o.weight_decay : 1),
            float(o.decoupled ? 0 : o.weight_decay),
            float(o.beta1),
            float(1 - o.beta1),
            float(o.beta2),
            float(1 - o.beta2),
            float(o.eps),
            float(o.lr / bias(o.beta1)),
            float(1 / __builtin_sqrt(bias(o.beta2))),
            o.beta1 > 0.5};
  }

  template <class Store, int N>
  Pack<N> operator()(const Store& store, Place<N> at, Pack<N> value, Pack<N> grad) const {
    if (decay != 0) grad = grad + value * decay;
    Pack<N> mean = read_state(store, 0, at);
    // Start from the nearer end, as torch.lerp does.
    const Pack<N> change = grad - mean;
    mean = near_mean ? mean + change * rest1 : grad - change * beta1;
    const Pack<N> square = read_state(store, 1, at) * beta2 + grad * rest2 * grad;
    write_state(store, 0, at, mean);
    write_state(store, 1, at, square);
    return value * shrink - mean * step_size / (square_root(square) * unbias + eps);
  }
};

struct SgdRule {
  float lr, momentum, decay;
  bool has_momentum, nesterov;

  template <class Store, int N>
  Pack<N> operator()(const Store& store, Place<N> at, Pack<N> value, Pack<N> grad) const {
    if (decay != 0) grad = grad + value * decay;
    if (has_momentum) {
      const Pack<N> velocity = read_state(store, 0, at) * momentum + grad;
      write_state(store, 0, at, velocity);
      grad = nesterov ? grad + velocity * momentum : velocity;
    }
    return value - grad * lr;
  }
};

// The arguments are copies, so that the compiler knows that no store changes them.
template <class Rule, class Store, class Grad>
[[gnu::flatten]] void update_range(const Rule rule, const Store store, const Grad* grad,
                                   float factor, int64_t begin, int64_t end) {
  for_each_place(begin, end, [&](auto at) {
    prefetch(grad, at);
    prefetch(store.weight, at);
    const auto value = at.read([&](int64_t i, int n) { return store.read(i, n); });
    at.write(rule(store, at, value, load(grad, at) * factor),
             [&](int64_t i, int n, Floats x) { store.write(i, n, x); });
  });
}

template <class RuleOf>
void update_chunks(const Update& update, const Chunks<Slot>& chunks, bool maximize, int threads,
                   RuleOf rule_of) {
  const float factor = maximize ? -update.clip : update.clip;
  chunks.run(threads, [&](int64_t, int64_t tensor, int64_t begin, int64_t end) {
    const Slot& slot = update.slots[tensor];
    with_storage(slot, update.seed, [&](auto store) {
      const auto run = [&](const auto* grad) {
        update_range(rule_of(tensor), store, grad, factor, begin, end);
      };
      if (slot.float32_grad) {
        run(static_cast<const float*>(slot.grad));
      } else {
        run(static_cast<const typename decltype(store)::Weight*>(slot.grad));
      }
    });
  });
}

}  // namespace

void adam(const Update& update, const Adam& options, int threads) {
  // Allocate before the counts change, so that a failure changes nothing.
  const Chunks<Slot> chunks(update.slots, update.count);
  const Buffer<AdamRule> rules(update.count);
  for (int64_t i = 0; i < update.count; ++i) {
    float& step = *update.slots[i].step;
    rules[i] = AdamRule::at_step(options, step + 1.0);
    step += 1;
  }
  update_chunks(update, chunks, options.maximize, threads, [&](int64_t i) { return rules[i]; });
}

void sgd(const Update& update, const Sgd& options, int threads) {
  const Chunks<Slot> chunks(update.slots, update.count);
  const SgdRule rule{float(options.lr), float(options.momentum), float(options.weight_decay),
                     options.momentum != 0, options.nesterov};
  update_chunks(update, chunks, options.maximize, threads, [&](int64_t) { return rule; });
}

}  // namespace halfwise::HALFWISE_TARGET
