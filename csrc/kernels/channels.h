// The two ways in which a norm's channels lie in memory. Both offer the same steps.
//
// A cell is one channel of one sample, and a set is the cells that share statistics. Batch norm
// counts the whole batch as one sample. The tensor is cut into units, each holding whole sets, and
// a unit into pieces. `add_moments` sums a piece, and `moments` adds those up for a set. In
// backward, `add_grads` sums a piece, and `total` adds those up for a cell. `each` visits a piece.
//
// Float32 sums are short and taken about a value near the data, so that a large mean cancels
// nothing. They are then moved to float64, as sums of x and x^2.
#pragma once

#include "kernels/lines.h"
#include "kernels/normalise.h"

namespace halfwise::HALFWISE_TARGET {

// A cell's result is (x - mean) * slope + shift, plus grad * scale in backward.
template <class T>
struct Terms {
  T mean, slope, shift, scale;
};

// Turns the sums of d and d^2 over `count` values, where d = x - pivot, into those of x and x^2.
inline Two<double> about_zero(Two<float> sums, double pivot, double count) {
  const double sum = sums.first + pivot * count;
  return {sum, sums.second + pivot * (sums.first + sum)};
}

struct Cells {
  int64_t samples, channels, groups, group_size;
  int64_t cell_size;

  explicit Cells(const ChannelNorm& norm)
      : samples(norm.groups ? norm.batch : 1),
        channels(norm.channels),
        groups(norm.groups ? norm.groups : channels),
        group_size(channels / groups),
        cell_size(norm.batch / samples * norm.plane) {}
};

// Each cell is one contiguous plane, or for batch norm one in each sample. A unit is a set.
class Planes : public Cells {
 public:
  explicit Planes(const ChannelNorm& norm)
      : Cells(norm),
        plane_(norm.plane),
        planes_(cell_size / plane_),
        planes_in_piece_(max(1, kPiece / plane_)),
        parts_(divide_up(plane_, kPiece)),
        cuts_(divide_up(planes_, planes_in_piece_) * parts_),
        channels_in_piece_(min(group_size, max(1, kPiece / cell_size))),
        pieces_(divide_up(group_size, channels_in_piece_) * cuts_),
        sums_(samples * channels * cuts_) {}

  int64_t sets_in_unit() const { return 1; }
  int64_t pieces() const { return pieces_; }

  // How far ahead lies what will be needed next: for batch norm, in the next sample.
  int64_t next() const { return planes_ > 1 && parts_ == 1 ? channels * plane_ : 512; }

  template <class T>
  [[gnu::flatten]] void add_moments(int64_t set, int64_t piece, const T* x) const {
    Piece p = piece_at(set, piece);
    // Only the set's total matters, so neighbouring channels count as one long plane.
    p.length *= p.cells;
    Two<double> total{};
    for_each_run(p, [&](int64_t first, int64_t planes, int64_t length) {
      const int lanes = min(length, kLanes);
      const float pivot = add_lanes(load(x + first, lanes)) / lanes;
      const Two<float> sums = sum_run(first, planes, length, [&](auto at) {
        prefetch(x, at, next());
        const auto d = load(x, at) - pivot;
        return two(d, d * d);
      });
      total += about_zero(sums, pivot, planes * length);
    });
    sums_[set * pieces_ + piece] = total;
  }

  Two<double> moments(int64_t set, int64_t, int64_t) const {
    Two<double> total{};
    for (int64_t i = 0; i < pieces_; ++i) total += sums_[set * pieces_ + i];
    return total;
  }

  // Sums grad and grad * (x - mean).
  template <class T>
  [[gnu::flatten]] void add_grads(int64_t set, int64_t piece, const T* x, const T* grad,
                                  const float* means) const {
    const float mean = means[set];
    Piece p = piece_at(set, piece);
    for (int64_t i = 0; i < p.cells; ++i, p.first += plane_) {
      Two<double> total{};
      for_each_run(p, [&](int64_t first, int64_t planes, int64_t length) {
        total += sum_run(first, planes, length, [&](auto at) {
          prefetch(x, at, next());
          prefetch(grad, at, next());
          const auto g = load(grad, at);
          return two(g, g * (load(x, at) - mean));
        });
      });
      sums_[p.sum + i] = total;
    }
  }

  Two<double> total(int64_t sample, int64_t channel) const {
    Two<double> total{};
    for (int64_t i = 0; i < cuts_; ++i) total += sums_[(sample * channels + channel) * cuts_ + i];
    return total;
  }

  // Calls `body(place, terms)`, with the terms that `terms_of(set, channel)` gives for the place.
  template <class TermsOf, class Body>
  [[gnu::flatten]] void each(int64_t set, int64_t piece, TermsOf terms_of, Body body) const {
    const Piece p = piece_at(set, piece);
    const int64_t stride = channels * plane_, channel = p.cell % channels;
    for (int64_t i = 0; i < p.cells; ++i) {
      const Terms<float> terms = terms_of(set, channel + i);
      for (int64_t n = 0, first = p.first + i * plane_; n < p.planes; ++n, first += stride) {
        for_each_place(first, first + p.length, [&](auto at) { body(at, terms); });
      }
    }
  }

 private:
  static constexpr int64_t kPiece = 2 * kTaskSize;
  static constexpr int64_t kRun = kPacksInRun * kStrip;

  // Several whole cells, or several planes of one cell, or part of one plane.
  struct Piece {
    int64_t cell, cells, first, planes, length;
    int64_t sum;  // Where its first cell's sums go.
  };

  Piece piece_at(int64_t set, int64_t piece) const {
    const int64_t start = set * group_size;
    if (pieces_ == 1) return {start, group_size, start * plane_, planes_, plane_, start};
    const int64_t skipped = piece / cuts_ * channels_in_piece_, cell = start + skipped;
    const int64_t cut = piece % cuts_;
    const int64_t n = cut / parts_ * planes_in_piece_, offset = cut % parts_ * kPiece;
    return {cell,
            min(channels_in_piece_, group_size - skipped),
            (n * channels + cell) * plane_ + offset,
            min(planes_in_piece_, planes_ - n),
            min(kPiece, plane_ - offset),
            cell * cuts_ + cut};
  }

  // Calls `body(first, planes, length)` for runs that are short enough to sum in float32.
  template <class Body>
  void for_each_run(const Piece& p, Body body) const {
    const int64_t step = p.planes == 1 ? 1 : max(1, kRun / p.length);
    for (int64_t n = 0; n < p.planes; n += step) {
      for (int64_t i = 0; i < p.length; i += kRun) {
        body(p.first + n * channels * plane_ + i, min(step, p.planes - n), min(kRun, p.length - i));
      }
    }
  }

  template <class Summands>
  Two<float> sum_run(int64_t first, int64_t planes, int64_t length, Summands summands) const {
    Two<Floats> sums{};
    for (int64_t n = 0; n < planes; ++n, first += channels * plane_) {
      add_terms(sums, first, first + length, summands);
    }
    return add_lanes(sums);
  }

  const int64_t plane_, planes_, planes_in_piece_;
  const int64_t parts_, cuts_;  // The pieces in a plane, and in a cell.
  const int64_t channels_in_piece_, pieces_;
  const Buffer<Two<double>> sums_;
};

// Each sample is a matrix in which a column belongs to one channel. A unit is a sample.
//
// Channels-last tensors are like this. So is a batch of small planes, where a channel has several
// columns side by side. Narrow rows are joined end to end, to fill the vectors.
class Columns : public Cells {
 public:
  explicit Columns(const ChannelNorm& norm)
      : Cells(norm),
        repeat_(norm.channels_last ? 1 : norm.plane),
        joined_(rows_to_join(cell_size / repeat_, channels * repeat_)),
        rows_(cell_size / repeat_ / joined_),
        width_(channels * repeat_ * joined_),
        blocks_(divide_up(width_, kBlock)),
        rows_in_chunk_(
            max(max(kRun, 2 * kTaskSize / width_), divide_up(rows_ * samples * blocks_, kTasks))),
        chunks_(divide_up(rows_, rows_in_chunk_)),
        sums_(samples * chunks_ * width_) {}

  int64_t sets_in_unit() const { return groups; }
  int64_t pieces() const { return chunks_ * blocks_; }
  int64_t next() const { return max(width_, 1024); }

  template <class T>
  [[gnu::flatten]] void add_moments(int64_t sample, int64_t piece, const T* x) const {
    const Piece p = piece_at(sample, piece);
    alignas(64) float pivots[kBlock];
    for_each_run(p, [&](int64_t first, int64_t rows) {
      const int64_t few = min(rows, kPivotRows);
      for_each_place(0, p.columns, [&](auto at) {
        auto sum = load(x + first, at);
        for (int64_t n = 1; n < few; ++n) sum = sum + load(x + first + n * width_, at);
        store(pivots, at.whole(), sum / few);
      });
      const auto summands = [&](int64_t row, auto at) {
        prefetch(x + row, at, next());
        const auto d = load(x + row, at) - load(pivots, at.whole());
        return two(d, d * d);
      };
      sum_run(p, first, rows, summands,
              [&](int64_t j, Two<float> sums) { return about_zero(sums, pivots[j], rows); });
    });
  }

  Two<double> moments(int64_t, int64_t sample, int64_t first_channel) const {
    Two<double> sums{};
    for (int64_t i = 0; i < group_size; ++i) sums += total(sample, first_channel + i);
    return sums;
  }

  template <class T>
  [[gnu::flatten]] void add_grads(int64_t sample, int64_t piece, const T* x, const T* grad,
                                  const float* means) const {
    const Piece p = piece_at(sample, piece);
    alignas(64) float mean[kBlock] = {};
    for_each_column(sample, p, [&](int64_t j, int64_t set, int64_t) { mean[j] = means[set]; });
    const auto summands = [&](int64_t row, auto at) {
      prefetch(x + row, at, next());
      prefetch(grad + row, at, next());
      const auto g = load(grad + row, at);
      return two(g, g * (load(x + row, at) - load(mean, at.whole())));
    };
    for_each_run(p, [&](int64_t first, int64_t rows) {
      sum_run(p, first, rows, summands, [](int64_t, Two<float> sums) { return sums; });
    });
  }

  Two<double> total(int64_t sample, int64_t channel) const {
    const int64_t period = channels * repeat_;
    const Two<double>* sums = &sums_[sample * chunks_ * width_ + channel * repeat_];
    Two<double> total{};
    for (int64_t i = 0; i < chunks_ * joined_; ++i) {
      for (int64_t j = 0; j < repeat_; ++j) total += sums[i * period + j];
    }
    return total;
  }

  template <class TermsOf, class Body>
  [[gnu::flatten]] void each(int64_t sample, int64_t piece, TermsOf terms_of, Body body) const {
    const Piece p = piece_at(sample, piece);
    alignas(64) Terms<float[kBlock]> all;
    for_each_column(sample, p, [&](int64_t j, int64_t set, int64_t channel) {
      const Terms<float> terms = terms_of(set, channel);
      all.mean[j] = terms.mean;
      all.slope[j] = terms.slope;
      all.shift[j] = terms.shift;
      all.scale[j] = terms.scale;
    });
    for (int64_t n = 0, first = p.first; n < p.rows; ++n, first += width_) {
      for_each_place(0, p.columns, [&](auto at) {
        const Terms<decltype(load(all.mean, at))> terms{load(all.mean, at), load(all.slope, at),
                                                        load(all.shift, at), load(all.scale, at)};
        at.first += first;
        body(at, terms);
      });
    }
  }

 private:
  static constexpr int64_t kBlock = 1024;   // Columns in a piece.
  static constexpr int64_t kRun = 128;      // Rows that are summed in float32.
  static constexpr int64_t kPivotRows = 8;  // Enough that one outlier does no harm.
  static constexpr int64_t kTasks = 128;    // More pieces would only add sums to combine.

  struct Piece {
    int64_t first, rows, column, columns;
    Two<double>* sums;
  };

  static int64_t rows_to_join(int64_t rows, int64_t width) {
    int64_t count = max(1, min(128 / width, rows / 32));
    while (rows % count) --count;
    return count;
  }

  Piece piece_at(int64_t sample, int64_t piece) const {
    const int64_t chunk = piece / blocks_, row = chunk * rows_in_chunk_;
    const int64_t column = piece % blocks_ * kBlock;
    return {(sample * rows_ + row) * width_ + column, min(rows_in_chunk_, rows_ - row), column,
            min(kBlock, width_ - column), &sums_[(sample * chunks_ + chunk) * width_ + column]};
  }

  // Calls `body(j, set, channel)` for the piece's j-th column, without dividing for each.
  template <class Body>
  void for_each_column(int64_t sample, const Piece& p, Body body) const {
    int64_t channel = p.column / repeat_ % channels, group = channel / group_size;
    int64_t copy = p.column % repeat_, member = channel % group_size;
    for (int64_t j = 0; j < p.columns; ++j) {
      body(j, sample * groups + group, channel);
      if (++copy < repeat_) continue;
      copy = 0;
      if (++member == group_size) member = 0, ++group;
      if (++channel == channels) channel = group = 0;
    }
  }

  // Clears the piece's sums, and calls `body(first, rows)` for each of its runs.
  template <class Body>
  void for_each_run(const Piece& p, Body body) const {
    for (int64_t j = 0; j < p.columns; ++j) p.sums[j] = {};
    for (int64_t n = 0; n < p.rows; n += kRun) body(p.first + n * width_, min(kRun, p.rows - n));
  }

  // Sums `summands(row's offset, place)` down each column j, and keeps `finish(j, sums)`.
  template <class Summands, class Finish>
  void sum_run(const Piece& p, int64_t first, int64_t rows, Summands summands,
               Finish finish) const {
    alignas(64) Two<float[kBlock]> sums;
    for_each_vector(0, p.columns, [&](int64_t j, int) {
      store(sums.first + j, Floats{});
      store(sums.second + j, Floats{});
    });
    for (int64_t n = 0; n < rows; ++n, first += width_) {
      for_each_place(0, p.columns, [&](auto at) {
        const auto both = summands(first, at);
        store(sums.first, at.whole(), load(sums.first, at.whole()) + both.first);
        store(sums.second, at.whole(), load(sums.second, at.whole()) + both.second);
      });
    }
    for (int64_t j = 0; j < p.columns; ++j)
      p.sums[j] += finish(j, Two{sums.first[j], sums.second[j]});
  }

  const int64_t repeat_, joined_, rows_, width_, blocks_, rows_in_chunk_, chunks_;
  const Buffer<Two<double>> sums_;
};

}  // namespace halfwise::HALFWISE_TARGET
