// Softmax and log-softmax. Backward starts again from the input, since the result was rounded.
#include "kernels/lines.h"
#include "kernels/table.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// A line's exponentials are kept between passes if there are no more than this.
constexpr int64_t kKept = 8192;

// The most elements in a (size, inner) block that goes through a tile.
constexpr int64_t kSmallBlock = 64;

// e = exp((x - peak) * scale), along a line.
template <class Line, class T>
class Exponentials {
 public:
  Exponentials(Line line, const T* x, float scale, float* room)
      : x_(x), scale_(scale), kept_(line.slots() <= kKept ? room : nullptr), peak_(line.peak(x)) {}

  template <int N>
  Pack<N> exponent(Place<N> at) const {
    return (load(x_, at) - peak_) * scale_;
  }

  template <int N>
  Pack<N> compute(Place<N> at, Place<N> slot) const {
    const Pack<N> e = exp_nonpositive(exponent(at));
    if (kept_) store(kept_, slot.whole(), e);
    return e;
  }

  template <int N>
  Pack<N> recall(Place<N> at, Place<N> slot) const {
    return kept_ ? load(kept_, slot.whole()) : exp_nonpositive(exponent(at));
  }

 private:
  const T* const x_;
  const float scale_;
  float* const kept_;
  const decltype(Line{}.peak(x_)) peak_;
};

template <class Line, class T, class Result>
[[gnu::flatten, gnu::noinline]] void forward(const Softmax& problem, Line line, const T* x,
                                             Result* y) {
  alignas(64) float room[kKept];
  const Exponentials exps(line, x, problem.scale, room);
  const auto sums = line.sums([&](auto at, auto slot) {
    prefetch(x, at, line.next());
    prefetch(y, at, 0);
    const auto e = exps.compute(at, slot);
    return Two{e, e};
  });
  if (problem.log) {
    const auto log_total = logarithm(sums.first);
    line.each([&](auto at, auto) { store(y, at, exps.exponent(at) - log_total); });
  } else {
    const auto share = reciprocal(sums.first);
    line.each([&](auto at, auto slot) { store(y, at, exps.recall(at, slot) * share); });
  }
}

template <class Line, class T, class Result>
[[gnu::flatten, gnu::noinline]] void backward(const Softmax& problem, Line line, const T* x,
                                              const Result* grad, T* out) {
  alignas(64) float room[kKept];
  const float scale = problem.scale;
  const bool log = problem.log;
  const Exponentials exps(line, x, scale, room);
  const auto sums = line.sums([&](auto at, auto slot) {
    prefetch(x, at, line.next());
    prefetch(grad, at, line.next());
    prefetch(out, at, 0);
    const auto e = exps.compute(at, slot), g = load(grad, at);
    return Two{e, log ? g : g * e};
  });
  const auto mean = sums.second / sums.first;
  if (log) {
    line.each([&](auto at, auto slot) {
      store(out, at, (load(grad, at) - exps.recall(at, slot) * mean) * scale);
    });
  } else {
    const auto share = reciprocal(sums.first) * scale;
    line.each([&](auto at, auto slot) {
      store(out, at, (load(grad, at) - mean) * (exps.recall(at, slot) * share));
    });
  }
}

bool is_tiled(const Softmax& problem) {
  if (problem.inner == 1) return problem.size < kShortLine;
  return problem.inner <= kLanes / 2 && problem.size * problem.inner <= kSmallBlock;
}

int threads_for_softmax(const Softmax& problem, int threads) {
  return threads_for(2.0 * problem.outer * problem.size * problem.inner, threads);
}

// Calls `body(line, offset)` for rows or strips that cover the tensor.
template <class Body>
void for_each_line(const Softmax& problem, int threads, const Body& body) {
  const int64_t size = problem.size, inner = problem.inner, strips = divide_up(inner, kStrip);
  const int64_t step = max(1, kTaskSize / (size * min(inner, kStrip)));
  threads = threads_for_softmax(problem, threads);
  parallel_ranges(problem.outer * strips, step, threads, [&](int64_t begin, int64_t end) {
    if (inner == 1) {
      for (int64_t row = begin; row < end; ++row) body(Row{size}, row * size);
      return;
    }
    for (int64_t i = begin; i < end; ++i) {
      const int64_t block = i / strips * size * inner, column = i % strips * kStrip;
      if (column + kStrip <= inner) {
        body(Strip<kPack>{size, inner}, block + column);
        continue;
      }
      for_each_vector(column, inner,
                      [&](int64_t j, int n) { body(Strip<1>{size, inner, n}, block + j); });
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

template <class T, class Result>
void forward(const Softmax& problem, const T* x, Result* y, int threads) {
  if (!is_tiled(problem)) {
    return for_each_line(problem, threads,
                         [&](auto line, int64_t i) { forward(problem, line, x + i, y + i); });
  }
  const int64_t block = problem.size * problem.inner, stride = problem.inner * kStrip;
  for_each_tile(problem, threads, [&](int64_t offset, int64_t count) {
    Tile<T, kSmallBlock> input;
    Tile<Result, kSmallBlock> result;
    input.read(x + offset, count, block);
    for (int64_t i = 0; i < stride; i += kStrip) {
      forward(problem, Strip<kPack>{problem.size, stride}, input.values + i, result.values + i);
    }
    result.write(y + offset, count, block);
  });
}

template <class T, class Result>
void backward(const Softmax& problem, const T* x, const Result* grad, T* out, int threads) {
  if (!is_tiled(problem)) {
    return for_each_line(problem, threads, [&](auto line, int64_t i) {
      backward(problem, line, x + i, grad + i, out + i);
    });
  }
  const int64_t block = problem.size * problem.inner, stride = problem.inner * kStrip;
  for_each_tile(problem, threads, [&](int64_t offset, int64_t count) {
    Tile<T, kSmallBlock> input, result;
    Tile<Result, kSmallBlock> grads;
    input.read(x + offset, count, block);
    grads.read(grad + offset, count, block);
    for (int64_t i = 0; i < stride; i += kStrip) {
      backward(problem, Strip<kPack>{problem.size, stride}, input.values + i, grads.values + i,
               result.values + i);
    }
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
