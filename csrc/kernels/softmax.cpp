// Softmax and log-softmax. Backward starts again from the input, since the result was rounded.
#include "kernels/softmax.h"
#include "kernels/lines.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// Exponentials are kept between passes if there are no more than this, which fit in the cache.
constexpr int64_t kKept = 1 << 17;

// The most elements in a (size, inner) block that goes through a tile.
constexpr int64_t kSmallBlock = 64;

// Each pass over a row waits for the last one's sum, so several rows take each pass together.
constexpr int64_t kBatch = 16, kBatchSize = 2048;

// Lines that lie `step` elements apart, and room for their exponentials or null.
template <class Line>
struct Batch {
  Line line;
  int64_t count, step;
  float* room;

  int64_t next() const { return max(line.next(), count * step); }
};

// e = exp((x - peak) * scale), along a line.
template <class T, class Stat>
struct Exponentials {
  const T* x;
  float* kept;
  float scale;
  Stat peak;

  template <int N>
  Pack<N> exponent(Place<N> at) const {
    return (load(x, at) - peak) * scale;
  }

  template <int N>
  Pack<N> compute(Place<N> at, Place<N> slot) const {
    Pack<N> e = exp_nonpositive(exponent(at));
    if (kept) store(kept, slot.whole(), e);
    return e;
  }

  template <int N>
  Pack<N> recall(Place<N> at, Place<N> slot) const {
    return kept ? load(kept, slot.whole()) : exp_nonpositive(exponent(at));
  }
};

// For each line, finds its peak, then `sum(exponentials, offset)`, and then calls
// `write(exponentials, offset, sums)`.
template <class Line, class T, class Sum, class Write>
void in_three_passes(const Batch<Line>& batch, const T* x, float scale, Sum sum, Write write) {
  using Stat = decltype(batch.line.peak(x));
  Stat peaks[kBatch];
  Two<Stat> sums[kBatch];
  const auto exps = [&](int64_t i) {
    float* kept = batch.room ? batch.room + i * padded(batch.line.slots()) : nullptr;
    return Exponentials<T, Stat>{x + i * batch.step, kept, scale, peaks[i]};
  };
  for (int64_t i = 0; i < batch.count; ++i) peaks[i] = batch.line.peak(x + i * batch.step);
  for (int64_t i = 0; i < batch.count; ++i) sums[i] = sum(exps(i), i * batch.step);
  for (int64_t i = 0; i < batch.count; ++i) write(exps(i), i * batch.step, sums[i]);
}

template <class Line, class T, class Result>
[[gnu::flatten, gnu::noinline]] void forward(const Softmax& problem, Batch<Line> batch, const T* x,
                                             Result* y) {
  const Line line = batch.line;
  const bool log = problem.log;
  if (log) batch.room = nullptr;
  const auto sum = [&](auto exps, int64_t i) {
    return line.sums([&](auto at, auto slot) {
      prefetch(exps.x, at, batch.next());
      prefetch(y + i, at, 0);
      const auto e = exps.compute(at, slot);
      return two(e, e);
    });
  };
  in_three_passes(batch, x, problem.scale, sum, [&](auto exps, int64_t i, auto sums) {
    if (log) {
      const auto log_total = logarithm(sums.first);
      line.each([&](auto at, auto) { store(y + i, at, exps.exponent(at) - log_total); });
    } else {
      const auto share = reciprocal(sums.first);
      line.each([&](auto at, auto slot) { store(y + i, at, exps.recall(at, slot) * share); });
    }
  });
}

template <class Line, class T, class Result>
[[gnu::flatten, gnu::noinline]] void backward(const Softmax& problem, Batch<Line> batch, const T* x,
                                              const Result* grad, T* out) {
  const Line line = batch.line;
  const float scale = problem.scale;
  const bool log = problem.log;
  const auto sum = [&](auto exps, int64_t i) {
    return line.sums([&](auto at, auto slot) {
      prefetch(exps.x, at, batch.next());
      prefetch(grad + i, at, line.soon());
      prefetch(out + i, at, 0);
      const auto e = exps.compute(at, slot), g = load(grad + i, at);
      return log ? two(e, g) : two(e, g * e);
    });
  };
  in_three_passes(batch, x, scale, sum, [&](auto exps, int64_t i, auto sums) {
    const auto mean = sums.second / sums.first, share = reciprocal(sums.first) * scale;
    line.each([&](auto at, auto slot) {
      const auto g = load(grad + i, at), e = exps.recall(at, slot);
      store(out + i, at, log ? (g - e * mean) * scale : (g - mean) * (e * share));
    });
  });
}

bool is_tiled(const Softmax& problem) {
  if (problem.inner == 1) return problem.size < kShortLine;
  return problem.inner <= kLanes / 2 && problem.size * problem.inner <= kSmallBlock;
}

int threads_for_softmax(const Softmax& problem, int threads) {
  return threads_for(2.0 * problem.outer * problem.size * problem.inner, threads);
}

// Calls `body(batch, offset)` for rows or strips that cover the tensor.
template <class Body>
void for_each_batch(const Softmax& problem, int threads, const Body& body) {
  const int64_t size = problem.size, inner = problem.inner, strips = divide_up(inner, kStrip);
  const int64_t rows = inner == 1 ? max(1, min(kBatch, kBatchSize / size)) : 1;
  const int64_t step = rows * max(1, kTaskSize / (rows * size * min(inner, kStrip)));
  const int64_t slots = inner == 1 ? rows * padded(size) : size * padded(min(inner, kStrip));
  threads = threads_for_softmax(problem, threads);
  const Buffer<float> rooms(slots <= kKept ? threads * slots : 0);
  parallel_ranges(problem.outer * strips, step, threads, [&](int64_t begin, int64_t end) {
    float* const room = slots <= kKept ? &rooms[thread_number() % threads * slots] : nullptr;
    for (int64_t i = begin; i < end; i += rows) {
      if (inner == 1) {
        body(Batch<Row>{{size}, min(rows, end - i), size, room}, i * size);
        continue;
      }
      const int64_t column = i % strips * kStrip, offset = i / strips * size * inner + column;
      const int64_t vectors = (inner - column) / kLanes;
      const int lanes = inner % kLanes;
      if (vectors >= kPack) {
        body(Batch<Strip<kPack>>{{size, inner}, 1, 0, room}, offset);
        continue;
      }
      if (vectors) body(Batch<Strip<1>>{{size, inner}, vectors, kLanes, room}, offset);
      if (lanes) body(Batch<Strip<1>>{{size, inner, lanes}, 1, 0, room}, offset + vectors * kLanes);
    }
  });
}

// Calls `body(offset, count)` for runs of up to kStrip blocks.
template <class Body>
void for_each_tile(const Softmax& problem, int threads, const Body& body) {
  const int64_t block = problem.size * problem.inner;
  const int64_t step = divide_up(kTaskSize / block, kStrip) * kStrip;
  threads = threads_for_softmax(problem, threads);
  parallel_ranges(problem.outer, step, threads, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kStrip) body(begin * block, min(kStrip, end - begin));
  });
}

// A tile holds one strip for each position along `inner`.
Batch<Strip<kPack>> strips_of_tile(const Softmax& problem, float* room) {
  return {{problem.size, problem.inner * kStrip}, problem.inner, kStrip, room};
}

template <class T, class Result>
void forward(const Softmax& problem, const T* x, Result* y, int threads) {
  if (!is_tiled(problem)) {
    return for_each_batch(problem, threads,
                          [&](auto batch, int64_t i) { forward(problem, batch, x + i, y + i); });
  }
  const int64_t block = problem.size * problem.inner;
  for_each_tile(problem, threads, [&](int64_t offset, int64_t count) {
    Tile<T, kSmallBlock> input;
    Tile<Result, kSmallBlock> result;
    Tile<float, kSmallBlock> room;
    input.read(x + offset, count, block);
    forward(problem, strips_of_tile(problem, room.values), input.values, result.values);
    result.write(y + offset, count, block);
  });
}

template <class T, class Result>
void backward(const Softmax& problem, const T* x, const Result* grad, T* out, int threads) {
  if (!is_tiled(problem)) {
    return for_each_batch(problem, threads, [&](auto batch, int64_t i) {
      backward(problem, batch, x + i, grad + i, out + i);
    });
  }
  const int64_t block = problem.size * problem.inner;
  for_each_tile(problem, threads, [&](int64_t offset, int64_t count) {
    Tile<T, kSmallBlock> input, result;
    Tile<Result, kSmallBlock> grads;
    Tile<float, kSmallBlock> room;
    input.read(x + offset, count, block);
    grads.read(grad + offset, count, block);
    backward(problem, strips_of_tile(problem, room.values), input.values, grads.values,
             result.values);
    result.write(out + offset, count, block);
  });
}

// Calls `body` with values of the input's type and the result's.
template <class Body>
void with_types(const Softmax& problem, Body body) {
  with_half(problem.type,
            [&](auto zero) { problem.float32_result ? body(zero, 0.f) : body(zero, zero); });
}

}  // namespace

void softmax_forward(const Softmax& problem, void* out, int threads) {
  with_types(problem, [&](auto zero, auto result) {
    forward(problem, static_cast<const decltype(zero)*>(problem.input),
            static_cast<decltype(result)*>(out), threads);
  });
}

void softmax_backward(const Softmax& problem, const void* grad, void* out, int threads) {
  with_types(problem, [&](auto zero, auto result) {
    using T = decltype(zero);
    backward(problem, static_cast<const T*>(problem.input),
             static_cast<const decltype(result)*>(grad), static_cast<T*>(out), threads);
  });
}

}  // namespace halfwise::HALFWISE_TARGET
