// Layer norm and RMS norm. The variance is summed about the mean, in a second pass over the row.
//
// With z = (x - mean) * rstd and h = grad * weight, the input's gradient is
// (h - mean(h) - z * mean(h * z)) * rstd. RMS norm takes both mean and mean(h) as zero.
#include "kernels/lines.h"
#include "kernels/normalise.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// In backward, wider rows are shared out by columns, so that a few of them fill the threads.
constexpr int64_t kWideRow = 8192;
constexpr int64_t kColumnBlock = 2048;

template <int N>
Pack<N> weighted(const Pack<N>& x, const float* weight, Place<N> slot) {
  return weight ? x * load(weight, slot) : x;
}

// Returns the line's mean and rstd.
template <class Line, class T>
[[gnu::flatten]] auto normalise(Line line, const T* x, const float* weight, const float* bias,
                                bool centred, float eps, T* y) {
  const auto values = [&](auto at, auto) { return two(load(x, at), load(x, at)); };
  const float count = line.size;
  decltype(line.sums(values).first) mean{};
  if (centred) mean = line.sums(values).first / count;
  const auto squares = line.sums([&](auto at, auto) {
    prefetch(y, at, 0);
    const auto d = load(x, at) - mean;
    return two(d * d, d);
  });
  const auto rstd = reciprocal(square_root(squares.first / count + eps));
  line.each([&](auto at, auto slot) {
    prefetch(x, at, line.next());
    const auto scaled = weighted((load(x, at) - mean) * rstd, weight, slot);
    store(y, at, bias ? scaled + load(bias, slot) : scaled);
  });
  return Two{mean, rstd};
}

// The backward pass of one line, whose statistics are floats or packs.
template <class T, class Stat>
struct Backward {
  const T *x, *grad;
  const float* weight;
  Stat mean, rstd;

  // Returns -mean(h) and -mean(h * z).
  template <class Line>
  Two<Stat> slopes(Line line, bool centred) const {
    const auto sums = line.sums([&](auto at, auto slot) {
      const auto h = weighted(load(grad, at), weight, slot);
      return two(h, h * (load(x, at) - mean));
    });
    const float share = -1.f / line.size;
    return {centred ? sums.first * share : Stat{}, sums.second * rstd * share};
  }

  // Writes the input's gradient, and adds the line's part to the parameters'. Each may be null.
  template <class Line>
  void finish(Line line, int64_t next, Two<Stat> slopes, T* out, Two<float*> sums) const {
    line.each([&](auto at, auto slot) {
      prefetch(x, at, next);
      prefetch(grad, at, next);
      const auto g = load(grad, at), z = (load(x, at) - mean) * rstd;
      const auto whole = slot.whole();
      if (sums.first) store(sums.first, whole, multiply_add(g, z, load(sums.first, whole)));
      if (sums.second) store(sums.second, whole, g + load(sums.second, whole));
      if (!out) return;
      prefetch(out, at, next);
      const auto pull = multiply_add(z, slopes.second, slopes.first);
      store(out, at, (weighted(g, weight, slot) + pull) * rstd);
    });
  }
};

// A parameter of short rows, with each value repeated across a strip.
class Repeated {
 public:
  Repeated(const float* values, int64_t width) : present_(values) {
    for (int64_t i = 0; values && i < width * kStrip; ++i) values_[i] = values[i / kStrip];
  }
  const float* data() const { return present_ ? values_ : nullptr; }

 private:
  alignas(64) float values_[kShortLine * kStrip];
  const bool present_;
};

template <class T>
class Rows {
 public:
  Rows(const RowNorm& norm, int threads)
      : norm_(norm),
        x_(static_cast<const T*>(norm.input)),
        width_(norm.width),
        centred_(norm.mean),
        threads_(threads_for(double(norm.rows) * (width_ + kLanes), threads)) {}

  void forward(const float* bias, float eps, T* y) const {
    if (width_ < kShortLine) return forward_short(bias, eps, y);
    parallel_ranges(
        norm_.rows, max(1, kTaskSize / width_), threads_, [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            const int64_t i = row * width_;
            const auto stats =
                normalise(Row{width_}, x_ + i, norm_.weight, bias, centred_, eps, y + i);
            if (centred_) norm_.mean[row] = stats.first;
            norm_.rstd[row] = stats.second;
          }
        });
  }

  void backward(const T* grad, const NormGrads& grads) const {
    T* const out = static_cast<T*>(grads.input);
    // Each chunk of rows sums the parameters' gradients in float32, in arrays of its own.
    const int64_t step = rows_in_chunk(), chunks = divide_up(norm_.rows, step);
    const int64_t stride = padded(width_);
    const Buffer<float> weights(grads.weight ? chunks * stride : 0);
    const Buffer<float> biases(grads.bias ? chunks * stride : 0);
    const auto cleared = [&](int64_t chunk, int64_t column, int64_t count) {
      const auto clear = [&](const Buffer<float>& sums) {
        float* start = sums.data() + chunk * stride + column;
        __builtin_memset(start, 0, padded(count) * sizeof(float));
        return start;
      };
      return Two{grads.weight ? clear(weights) : nullptr, grads.bias ? clear(biases) : nullptr};
    };

    if (width_ <= kWideRow) {
      parallel_ranges(norm_.rows, step, threads_, [&](int64_t begin, int64_t end) {
        const Two<float*> sums = cleared(begin / step, 0, width_);
        if (width_ < kShortLine) return backward_short(begin, end, grad, out, sums);
        for (int64_t row = begin; row < end; ++row) {
          finish(row, 0, width_, grad, out ? slopes(row, grad) : Two<float>{}, out, sums);
        }
      });
    } else {
      const Buffer<Two<float>> all(norm_.rows);
      parallel_for(norm_.rows, threads_,
                   [&](int64_t row) { all[row] = out ? slopes(row, grad) : Two<float>{}; });
      const int64_t blocks = divide_up(width_, kColumnBlock);
      parallel_for(chunks * blocks, threads_, [&](int64_t task) {
        const int64_t chunk = task / blocks, column = task % blocks * kColumnBlock;
        const int64_t count = min(kColumnBlock, width_ - column);
        const Two<float*> sums = cleared(chunk, column, count);
        for (int64_t row = chunk * step; row < min(norm_.rows, (chunk + 1) * step); ++row) {
          finish(row, column, count, grad, all[row], out, sums);
        }
      });
    }
    if (grads.weight) add_chunks(weights.data(), chunks, stride, grads.weight);
    if (grads.bias) add_chunks(biases.data(), chunks, stride, grads.bias);
  }

 private:
  int64_t rows_in_chunk() const {
    if (width_ < kShortLine) return 32 * kStrip;
    if (width_ > kWideRow) return 256;
    return min(256, max(max(16, kTaskSize / width_), norm_.rows / 32));
  }

  Backward<T, float> line_at(int64_t row, int64_t column, const T* grad) const {
    const int64_t i = row * width_ + column;
    return {x_ + i, grad + i, norm_.weight ? norm_.weight + column : nullptr,
            centred_ ? norm_.mean[row] : 0, norm_.rstd[row]};
  }

  [[gnu::flatten]] Two<float> slopes(int64_t row, const T* grad) const {
    return line_at(row, 0, grad).slopes(Row{width_}, centred_);
  }

  [[gnu::flatten]] void finish(int64_t row, int64_t column, int64_t count, const T* grad,
                               Two<float> slopes, T* out, Two<float*> sums) const {
    T* const start = out ? out + row * width_ + column : nullptr;
    line_at(row, column, grad).finish(Row{count}, Row{width_}.next(), slopes, start, sums);
  }

  void add_chunks(const float* sums, int64_t chunks, int64_t stride, float* out) const {
    constexpr int64_t kColumns = 256;
    const int threads = threads_for(double(chunks) * width_, threads_);
    parallel_ranges(width_, kColumns, threads, [&](int64_t begin, int64_t end) {
      double totals[kColumns] = {};
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        for (int64_t j = begin; j < end; ++j) totals[j - begin] += sums[chunk * stride + j];
      }
      for (int64_t j = begin; j < end; ++j) out[j] = float(totals[j - begin]);
    });
  }

  void forward_short(const float* biases, float eps, T* y) const {
    const Repeated weight(norm_.weight, width_), bias(biases, width_);
    const Strip<kPack> strip{width_, kStrip};
    parallel_ranges(norm_.rows, rows_in_chunk(), threads_, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; row += kStrip) {
        const int64_t count = min(kStrip, end - row);
        Tile<T, kShortLine> input, result;
        input.read(x_ + row * width_, count, width_);
        const auto stats = normalise(strip, input.values, weight.data(), bias.data(), centred_, eps,
                                     result.values);
        result.write(y + row * width_, count, width_);
        if (centred_) __builtin_memcpy(norm_.mean + row, &stats.first, count * sizeof(float));
        __builtin_memcpy(norm_.rstd + row, &stats.second, count * sizeof(float));
      }
    });
  }

  [[gnu::flatten]] void backward_short(int64_t begin, int64_t end, const T* grad, T* out,
                                       Two<float*> sums) const {
    const Repeated weight(norm_.weight, width_);
    const Strip<kPack> strip{width_, kStrip};
    alignas(64) float weights[kShortLine * kStrip] = {}, biases[kShortLine * kStrip] = {};
    for (int64_t row = begin; row < end; row += kStrip) {
      const int64_t count = min(kStrip, end - row);
      Tile<T, kShortLine> input, grads, result;
      input.read(x_ + row * width_, count, width_);
      grads.read(grad + row * width_, count, width_);
      Backward<T, Pack<kPack>> line{input.values, grads.values, weight.data(), {}, {}};
      if (centred_) __builtin_memcpy(&line.mean, norm_.mean + row, count * sizeof(float));
      __builtin_memcpy(&line.rstd, norm_.rstd + row, count * sizeof(float));
      line.finish(strip, 0, line.slopes(strip, centred_), result.values, {weights, biases});
      if (out) result.write(out + row * width_, count, width_);
    }
    for (int64_t j = 0; j < width_; ++j) {
      const Place<kPack> slot{j * kStrip};
      if (sums.first) sums.first[j] = add_lanes(add_up(load(weights, slot)));
      if (sums.second) sums.second[j] = add_lanes(add_up(load(biases, slot)));
    }
  }

  const RowNorm norm_;
  const T* const x_;
  const int64_t width_;
  const bool centred_;
  const int threads_;
};

}  // namespace

void row_norm_forward(const RowNorm& norm, const float* bias, double eps, void* out, int threads) {
  with_type(norm.type, [&](auto zero) {
    using T = decltype(zero);
    Rows<T>(norm, threads).forward(bias, float(eps), static_cast<T*>(out));
  });
}

void row_norm_backward(const RowNorm& norm, const void* grad, const NormGrads& out, int threads) {
  with_type(norm.type, [&](auto zero) {
    using T = decltype(zero);
    Rows<T>(norm, threads).backward(static_cast<const T*>(grad), out);
  });
}

}  // namespace halfwise::HALFWISE_TARGET
