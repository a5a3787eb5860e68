// Cross-entropy from logits of any type, computed in float32 registers.
//
// With e = exp(logit - peak), the target's e is kept out of the sum `others`. A confident row's
// loss is then log1p(others) and its gradient -others / total, and neither cancels.
#include "kernels/cross_entropy.h"
#include "indices.h"
#include "kernels/work.h"
#include "simd/math.h"
#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// Rows shorter than this would leave vectors part empty, so many go through a tile together.
constexpr int64_t kShortRow = 32;
constexpr int64_t kTile = 1024;

// Columns that are summed in float32, before they move to a float64 sum.
constexpr int64_t kRun = 8 * kPack * kLanes;

template <class T>
class Rows {
 public:
  explicit Rows(const CrossEntropy& problem)
      : problem_(problem),
        classes_(problem.classes),
        hard_(1 - problem.smoothing),
        soft_(problem.smoothing / max(1, classes_)) {
    if (soft_ == 0) return;
    for (int64_t j = 0; j < classes_; ++j) weight_total_ += weight(j);
  }

  void forward(RowStats* stats, float* losses, int threads) const {
    for_each_range(threads, [&](int64_t begin, int64_t end) {
      if (classes_ < kShortRow) return forward_tile(begin, end, stats, losses);
      for (int64_t row = begin; row < end; ++row) forward_row(row, stats[row], losses[row]);
    });
  }

  template <class Out>
  void backward(const RowStats* stats, const float* grads, Out* out, int64_t stride,
                int threads) const {
    for_each_range(threads, [&](int64_t begin, int64_t end) {
      if (classes_ < kShortRow) return backward_tile(begin, end, stats, grads, out, stride);
      for (int64_t row = begin; row < end; ++row) {
        backward_row(row, stats[row], grads[row], out + row * stride);
      }
    });
  }

 private:
  // A gradient is e * scale - weight * offset, except at the target.
  struct Slope {
    float scale, offset, at_target;
  };

  template <class Body>
  void for_each_range(int threads, const Body& body) const {
    const int64_t width = max(1, classes_);
    const int64_t step = max(1, (classes_ < kShortRow ? kTile : kTaskSize) / width);
    const double work = double(problem_.rows) * (width + kShortRow);
    parallel_ranges(problem_.rows, step, threads_for(work, threads), body);
  }

  const T* logits(int64_t row) const {
    return static_cast<const T*>(problem_.logits) + row * problem_.row_stride;
  }

  // Returns -1 for an ignored row. Another thread may have changed the target since its check.
  int64_t target(int64_t row) const {
    const int64_t t = problem_.target[row];
    return t == problem_.ignore_index || t < 0 || t >= classes_ ? -1 : t;
  }

  float weight(int64_t j) const { return problem_.weight ? problem_.weight[j] : 1.f; }

  template <int N>
  Pack<N> weights(Place<N> at) const {
    return problem_.weight ? load(problem_.weight, at) : make_pack<N>([](int) { return splat(1); });
  }

  // `shifted` and `own` are the target's logit - peak and e; `spread` sums weight * (peak - logit).
  float loss(int64_t t, float shifted, float own, double others, double spread) const {
    const double log_total = __builtin_log1pf(float(others + (own - 1.0)));
    const double plain = weight(t) * (log_total - shifted);
    if (soft_ == 0) return float(plain);
    return float(hard_ * plain + soft_ * (spread + log_total * weight_total_));
  }

  Slope slope(int64_t t, const RowStats& stats, float own, double grad) const {
    const double hard = hard_ * weight(t), soft_total = soft_ * weight_total_;
    const double share = grad / stats.total, offset = grad * soft_;
    return {float(share * (hard + soft_total)), float(offset),
            float(share * (own * soft_total - hard * stats.others) - offset * weight(t))};
  }

  // Returns the vector at column j, or the row's last whole vector if that comes first.
  Place<1> vector_at(int64_t j) const { return {min(j, classes_ - kLanes)}; }

  // Calls `body(place)` for whole vectors that cover a row, some columns twice.
  template <class Body>
  void cover_row(Body body) const {
    for (int64_t j = for_each_pack(0, classes_, body); j < classes_; j += kLanes)
      body(vector_at(j));
  }

  float peak_of(const T* x) const {
    Pack<kPack> peaks = make_pack<kPack>([=](int) { return load(x); });
    cover_row([&](auto at) {
      int k = 0;
      at.write(load(x, at), [&](int64_t, int, Floats values) {
        peaks.vectors[k] = larger(peaks[k], values);
        ++k;
      });
    });
    Floats peak = peaks[0];
    for (int k = 1; k < kPack; ++k) peak = larger(peak, peaks[k]);
    return largest_lane(peak);
  }

  // Sums `term(place)` over columns begin..end-1.
  template <class Term>
  Doubles sum(int64_t begin, int64_t end, Term term) const {
    Doubles total{};
    for (; begin < end; begin += kRun) {
      const int64_t stop = min(end, begin + kRun);
      Floats run{};
      int64_t j = for_each_pack(begin, stop, [&](Place<kPack> at) { run += add_up(term(at)); });
      for (; j < stop; j += kLanes) {
        const Place<1> at = vector_at(j);
        run += only_lanes(term(at)[0], j - at.first, stop - at.first);
      }
      total += fold_to_doubles(run);
    }
    return total;
  }

  [[gnu::flatten]] void forward_row(int64_t row, RowStats& stats, float& out) const {
    const int64_t t = target(row);
    stats = {};
    out = 0;
    if (t < 0) return;
    const T* x = logits(row);
    const float peak = peak_of(x), shifted = load_one(x + t) - peak, own = exp_nonpositive(shifted);
    const auto e = [=](auto at) { return exp_nonpositive(load(x, at) - peak); };
    const auto weighted = [&](auto at) { return weights(at) * (load(x, at) - peak); };
    const double others = sum_lanes(sum(0, t, e) + sum(t + 1, classes_, e));
    const double spread = soft_ == 0 ? 0 : -sum_lanes(sum(0, classes_, weighted));
    stats = {peak, float(others + own), float(others)};
    out = loss(t, shifted, own, others, spread);
  }

  template <class Out>
  [[gnu::flatten]] void backward_row(int64_t row, RowStats stats, float grad, Out* out) const {
    const int64_t t = target(row);
    if (t < 0) {
      __builtin_memset(out, 0, classes_ * sizeof(Out));
      return;
    }
    const T* x = logits(row);
    const Slope s = slope(t, stats, exp_nonpositive(load_one(x + t) - stats.peak), grad);
    const auto scaled = [=](auto at) {
      return exp_nonpositive(load(x, at) - stats.peak) * s.scale;
    };
    if (soft_ == 0) {
      cover_row([=](auto at) {
        prefetch(x, at);
        store(out, at, scaled(at));
      });
    } else {
      cover_row([&](auto at) { store(out, at, scaled(at) - weights(at) * s.offset); });
    }
    store_one(out + t, s.at_target);
  }

  void load_tile(int64_t begin, int64_t end, float* tile) const {
    if (problem_.row_stride == classes_) {
      return convert(logits(begin), tile, (end - begin) * classes_);
    }
    for (int64_t row = begin; row < end; ++row, tile += classes_) {
      convert(logits(row), tile, classes_);
    }
  }

  [[gnu::flatten]] static void exp_tile(const float* from, float* to, int64_t count) {
    for_each_place(0, count, [=](auto at) { store(to, at, exp_nonpositive(load(from, at))); });
  }

  void forward_tile(int64_t begin, int64_t end, RowStats* stats, float* losses) const {
    float shifted[kTile], exps[kTile];
    load_tile(begin, end, shifted);
    for (int64_t row = begin; row < end; ++row) {
      float* x = shifted + (row - begin) * classes_;
      float peak = -__builtin_inff();
      for (int64_t j = 0; j < classes_; ++j) peak = x[j] > peak ? x[j] : peak;
      for (int64_t j = 0; j < classes_; ++j) x[j] -= peak;
      stats[row] = {peak, 0, 0};
    }
    exp_tile(shifted, exps, (end - begin) * classes_);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t t = target(row);
      losses[row] = 0;
      if (t < 0) continue;
      const float* x = shifted + (row - begin) * classes_;
      float* e = exps + (row - begin) * classes_;
      const float own = e[t];
      e[t] = 0;
      double others = 0, spread = 0;
      for (int64_t j = 0; j < classes_; ++j) others += e[j];
      for (int64_t j = 0; soft_ != 0 && j < classes_; ++j) spread -= weight(j) * x[j];
      stats[row].total = float(others + own);
      stats[row].others = float(others);
      losses[row] = loss(t, x[t], own, others, spread);
    }
  }

  template <class Out>
  void backward_tile(int64_t begin, int64_t end, const RowStats* stats, const float* grads,
                     Out* out, int64_t stride) const {
    float tile[kTile];
    const int64_t count = (end - begin) * classes_;
    load_tile(begin, end, tile);
    for (int64_t row = begin; row < end; ++row) {
      float* x = tile + (row - begin) * classes_;
      for (int64_t j = 0; j < classes_; ++j) x[j] -= stats[row].peak;
    }
    exp_tile(tile, tile, count);
    for (int64_t row = begin; row < end; ++row) {
      float* e = tile + (row - begin) * classes_;
      const int64_t t = target(row);
      if (t < 0) {
        for (int64_t j = 0; j < classes_; ++j) e[j] = 0;
        continue;
      }
      const Slope s = slope(t, stats[row], e[t], grads[row]);
      for (int64_t j = 0; j < classes_; ++j) e[j] = e[j] * s.scale - weight(j) * s.offset;
      e[t] = s.at_target;
    }
    if (stride == classes_) return convert(tile, out + begin * classes_, count);
    for (int64_t row = begin; row < end; ++row) {
      convert(tile + (row - begin) * classes_, out + row * stride, classes_);
    }
  }

  const CrossEntropy problem_;
  const int64_t classes_;
  const double hard_, soft_;  // The smoothed label: the target's share, and every class's.
  double weight_total_ = 0;   // Only needed with smoothing.
};

}  // namespace

void cross_entropy_forward(const CrossEntropy& problem, RowStats* stats, float* losses,
                           int threads) {
  check_targets(problem);
  with_type(problem.type,
            [&](auto zero) { Rows<decltype(zero)>(problem).forward(stats, losses, threads); });
}

void cross_entropy_backward(const CrossEntropy& problem, const RowStats* stats,
                            const float* grad_losses, Type out_type, void* out, int64_t out_stride,
                            int threads) {
  check_targets(problem);
  with_type(out_type, [&](auto zero) {
    using T = decltype(zero);
    if (problem.type == Type::kFloat32) {
      Rows<float>(problem).backward(stats, grad_losses, static_cast<T*>(out), out_stride, threads);
    } else {
      Rows<T>(problem).backward(stats, grad_losses, static_cast<T*>(out), out_stride, threads);
    }
  });
}

}  // namespace halfwise::HALFWISE_TARGET
