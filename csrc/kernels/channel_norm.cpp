// Batch, group and instance norm. Each pass sums over cells, settles each set's few numbers in
// float64, and writes a linear function of its inputs. channels.h explains the words.
#include "kernels/channels.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// Calls `sum(unit, piece)`, then `settle(set, sample, first channel)`, then `write(unit, piece)`.
// The order across units changes no result, so it may depend on the number of threads.
template <class Layout, class Sum, class Settle, class Write>
void in_three_steps(const Layout& layout, int threads, Sum sum, Settle settle, Write write) {
  const int64_t sets = layout.samples * layout.groups, in_unit = layout.sets_in_unit();
  const int64_t units = sets / in_unit, pieces = layout.pieces();
  const int64_t unit_size = in_unit * layout.group_size * layout.cell_size;
  const auto settle_range = [&](int64_t begin, int64_t end) {
    int64_t sample = begin / layout.groups, channel = begin % layout.groups * layout.group_size;
    for (int64_t set = begin; set < end; ++set) {
      settle(set, sample, channel);
      channel += layout.group_size;
      if (channel == layout.channels) channel = 0, ++sample;
    }
  };
  threads = threads_for(double(units) * unit_size, threads);
  if (threads == 1 || pieces == 1 || units >= 4 * threads) {
    // A few units at a time, which are still in the cache when they are read again.
    parallel_ranges(units, max(1, kTaskSize / unit_size), threads, [&](int64_t begin, int64_t end) {
      for (int64_t unit = begin; unit < end; ++unit) {
        for (int64_t piece = 0; piece < pieces; ++piece) sum(unit, piece);
      }
      settle_range(begin * in_unit, end * in_unit);
      for (int64_t unit = begin; unit < end; ++unit) {
        for (int64_t piece = 0; piece < pieces; ++piece) write(unit, piece);
      }
    });
    return;
  }
  parallel_for(units * pieces, threads, [&](int64_t i) { sum(i / pieces, i % pieces); });
  parallel_ranges(sets, 256, threads, settle_range);
  parallel_for(units * pieces, threads, [&](int64_t i) { write(i / pieces, i % pieces); });
}

// Instance norm's running statistics follow the mean over its samples.
void update(const Running& running, const Cells& cells, const Two<double>* moments) {
  const double unbiased = double(cells.cell_size) / (cells.cell_size - 1);
  const double kept = 1 - running.momentum, share = running.momentum / cells.samples;
  for (int64_t c = 0; c < cells.channels; ++c) {
    Two<double> total{};
    for (int64_t n = 0; n < cells.samples; ++n) total += moments[n * cells.channels + c];
    running.mean[c] = float(kept * running.mean[c] + share * total.first);
    running.variance[c] = float(kept * running.variance[c] + share * total.second * unbiased);
  }
}

template <class Layout, class T>
void forward(const Layout& layout, const ChannelNorm& norm, const float* bias, double eps,
             const Running& running, T* y, int threads) {
  const T* const x = static_cast<const T*>(norm.input);
  const bool tracks = norm.training && running.mean;
  const Buffer<Two<double>> moments(tracks ? layout.samples * layout.groups : 0);
  const double count = layout.group_size * layout.cell_size;

  const auto sum = [&](int64_t unit, int64_t piece) {
    if (norm.training) layout.add_moments(unit, piece, x);
  };
  const auto settle = [&](int64_t set, int64_t sample, int64_t first) {
    double mean, variance;
    if (norm.training) {
      const Two<double> total = layout.moments(set, sample, first);
      mean = total.first / count;
      variance = total.second / count - mean * mean;
      if (variance < 0) variance = 0;
      if (tracks) moments[set] = {mean, variance};
    } else {
      mean = running.mean[set];
      variance = running.variance[set];
    }
    norm.mean[set] = float(mean);
    norm.rstd[set] = float(1 / __builtin_sqrt(variance + eps));
  };
  const auto terms_of = [norm, bias](int64_t set, int64_t c) {
    const float slope = norm.rstd[set] * (norm.weight ? norm.weight[c] : 1.f);
    return Terms<float>{norm.mean[set], slope, bias ? bias[c] : 0.f, 0};
  };
  in_three_steps(layout, threads, sum, settle, [&](int64_t unit, int64_t piece) {
    layout.each(unit, piece, terms_of, [x, y, next = layout.next()](auto at, const auto& terms) {
      prefetch(x, at, next);
      prefetch(y, at, next);
      store(y, at, multiply_add(load(x, at) - terms.mean, terms.slope, terms.shift));
    });
  });
  if (tracks) update(running, layout, moments.data());
}

template <class Layout>
void add_samples(const Layout& layout, const float* rstd, const NormGrads& grads, int threads) {
  constexpr int64_t kChannels = 64;
  threads = threads_for(8.0 * layout.samples * layout.channels, threads);
  parallel_ranges(layout.channels, kChannels, threads, [&](int64_t begin, int64_t end) {
    Two<double> totals[kChannels] = {};
    int64_t groups[kChannels];
    for (int64_t c = begin; c < end; ++c) groups[c - begin] = c / layout.group_size;
    for (int64_t n = 0; n < layout.samples; ++n) {
      for (int64_t c = begin; c < end; ++c) {
        const Two<double> cell = layout.total(n, c);
        totals[c - begin] +=
            Two{cell.first, cell.second * rstd[n * layout.groups + groups[c - begin]]};
      }
    }
    for (int64_t c = begin; c < end; ++c) {
      if (grads.bias) grads.bias[c] = float(totals[c - begin].first);
      if (grads.weight) grads.weight[c] = float(totals[c - begin].second);
    }
  });
}

template <class Layout, class T>
void backward(const Layout& layout, const ChannelNorm& norm, const T* grad, const NormGrads& grads,
              int threads) {
  const T* const x = static_cast<const T*>(norm.input);
  T* const out = static_cast<T*>(grads.input);
  const bool parameters = grads.weight || grads.bias, pulls = out && norm.training;
  // What the statistics pass on to the input: each set's shift and slope.
  const Buffer<Two<float>> pull(pulls ? layout.samples * layout.groups : 0);
  const double share = -1.0 / (layout.group_size * layout.cell_size);
  const auto weight = [weights = norm.weight](int64_t c) { return weights ? weights[c] : 1.f; };

  const auto sum = [&](int64_t unit, int64_t piece) {
    if (parameters || pulls) layout.add_grads(unit, piece, x, grad, norm.mean);
  };
  const auto settle = [&](int64_t set, int64_t sample, int64_t first) {
    if (!pulls) return;
    Two<double> total{};
    for (int64_t c = first; c < first + layout.group_size; ++c) {
      const Two<double> cell = layout.total(sample, c);
      total += Two{cell.first * weight(c), cell.second * weight(c)};
    }
    const double rstd = norm.rstd[set];
    pull[set] = {float(total.first * share * rstd),
                 float(total.second * share * rstd * rstd * rstd)};
  };
  const auto terms_of = [norm, weight, pulls, pull = pull.data()](int64_t set, int64_t c) {
    const Two<float> own = pulls ? pull[set] : Two<float>{};
    return Terms<float>{norm.mean[set], own.second, own.first, norm.rstd[set] * weight(c)};
  };
  in_three_steps(layout, threads, sum, settle, [&](int64_t unit, int64_t piece) {
    if (!out) return;
    layout.each(unit, piece, terms_of,
                [x, grad, out, pulls, next = layout.next()](auto at, const auto& terms) {
                  prefetch(grad, at, next);
                  prefetch(out, at, next);
                  if (!pulls) return store(out, at, load(grad, at) * terms.scale);
                  prefetch(x, at, next);
                  const auto linear =
                      multiply_add(load(x, at) - terms.mean, terms.slope, terms.shift);
                  store(out, at, multiply_add(load(grad, at), terms.scale, linear));
                });
  });
  if (parameters) add_samples(layout, norm.rstd, grads, threads);
}

// Calls `body(layout, a value of the input's type)`.
template <class Body>
void with_layout(const ChannelNorm& norm, Body body) {
  // A column costs a little whatever its height, and a plane whatever its size.
  const bool small_planes =
      !norm.groups && (norm.plane < kLanes || norm.plane < min(norm.batch, 2 * kStrip));
  with_half(norm.type, [&](auto zero) {
    if (norm.channels_last || small_planes) return body(Columns(norm), zero);
    body(Planes(norm), zero);
  });
}

}  // namespace

void channel_norm_forward(const ChannelNorm& norm, const float* bias, double eps,
                          const Running& running, void* out, int threads) {
  with_layout(norm, [&](const auto& layout, auto zero) {
    forward(layout, norm, bias, eps, running, static_cast<decltype(zero)*>(out), threads);
  });
}

void channel_norm_backward(const ChannelNorm& norm, const void* grad, const NormGrads& out,
                           int threads) {
  with_layout(norm, [&](const auto& layout, auto zero) {
    backward(layout, norm, static_cast<const decltype(zero)*>(grad), out, threads);
  });
}

}  // namespace halfwise::HALFWISE_TARGET
