// The gradient of take and embedding, index_add, and embedding_bag. The indices are sorted, so that
// each row of the table is summed in registers and written once.
#include "kernels/take.h"
#include "indices.h"
#include "kernels/work.h"
#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// The longest float32 sum. A row with more hits is cut into pieces, which are summed by any thread
// and then added up in float64.
constexpr int64_t kPiece = 256;

// The hardware cannot guess which slices come next, so they are fetched this many hits early.
constexpr int64_t kAhead = 8;

// The values that sums are added to before they are rounded, if there are any.
template <class T>
struct Base {
  const T* values = nullptr;
  float alpha = 1;

  Base from(int64_t i) const { return {values ? values + i : nullptr, alpha}; }
  Floats plus(Floats sums, int64_t i, int n = kLanes) const {
    return values ? load(values + i, n) + sums * alpha : sums;
  }
};

template <class T>
Base<T> base_of(const Take& take) {
  return {static_cast<const T*>(take.base), take.alpha};
}

// The hits of one sum, and their weights or null.
struct Terms {
  const Hit* hits;
  const float* weights;
  int64_t count;

  float weight(int64_t h) const { return weights ? weights[h] : 1; }
};

// Sums kVectors vectors of each hit's slice, in the order of the hits.
template <int kVectors, class T, class Out>
void sum_vectors(const T* grad, int64_t stride, Terms terms, Out* out, Base<T> base) {
  Floats sums[kVectors] = {};
  for (int64_t h = 0; h < terms.count; ++h) {
    const T* slice = grad + terms.hits[h].position * stride;
    const T* later = grad + terms.hits[h + kAhead].position * stride;
    for (int i = 0; i < kVectors * kLanes; i += 64 / sizeof(T)) __builtin_prefetch(later + i);
    for (int k = 0; k < kVectors; ++k) sums[k] += load(slice + k * kLanes) * terms.weight(h);
  }
  for (int k = 0; k < kVectors; ++k) store(out + k * kLanes, base.plus(sums[k], k * kLanes));
}

template <class T, class Out>
[[gnu::flatten]] void sum_slices(const T* grad, int64_t stride, Terms terms, Out* out,
                                 int64_t width, Base<T> base = {}) {
  if (width < kLanes) {
    for (int64_t i = 0; i < width; ++i) {
      float sum = 0;
      for (int64_t h = 0; h < terms.count; ++h) {
        sum += load_one(grad + terms.hits[h].position * stride + i) * terms.weight(h);
      }
      store(out + i, base.plus(splat(sum), i, 1), 1);
    }
    return;
  }
  int64_t i = 0;
  for (; i + 8 * kLanes <= width; i += 8 * kLanes) {
    sum_vectors<8>(grad + i, stride, terms, out + i, base.from(i));
  }
  if (i + 4 * kLanes <= width) {
    sum_vectors<4>(grad + i, stride, terms, out + i, base.from(i));
    i += 4 * kLanes;
  }
  for (; i < width; i += kLanes) {
    const int64_t at = min(i, width - kLanes);  // The last vector overlaps the one before.
    sum_vectors<1>(grad + at, stride, terms, out + at, base.from(at));
  }
}

template <class T>
[[gnu::flatten]] void store_doubles(T* out, const double* values, int64_t count, Base<T> base) {
  for_each_vector(0, count, [=](int64_t i, int n) {
    Floats x{};
    for (int lane = 0; lane < n; ++lane) x[lane] = float(values[i + lane]);
    store(out + i, base.plus(x, i, n), n);
  });
}

template <class T>
void sum_pieces(const float* pieces, int64_t count, T* out, int64_t width, Base<T> base) {
  constexpr int64_t kBlock = 256;
  for (int64_t begin = 0; begin < width; begin += kBlock) {
    const int64_t n = min(kBlock, width - begin);
    double sums[kBlock] = {};
    for (int64_t piece = 0; piece < count; ++piece) {
      for (int64_t i = 0; i < n; ++i) sums[i] += pieces[piece * width + begin + i];
    }
    store_doubles(out + begin, sums, n, base.from(begin));
  }
}

template <class T>
class SortedSum {
 public:
  explicit SortedSum(const Take& take)
      : take_(take),
        hits_(take.count + kAhead),
        hit_count_(sort_hits(take, hits_.data())),
        weights_(take.weights ? hit_count_ : 0),
        pieces_(2 * hit_count_ / kPiece),
        piece_count_(find_pieces()),
        partial_(take.outer * piece_count_ * take.inner) {
    for (int64_t h = 0; h < kAhead; ++h) hits_[hit_count_ + h] = {};
    if (take.sources) follow_sources(take, hits_.data(), hit_count_, weights_.data());
  }

  void run(int threads) const {
    const double work = double(take_.outer) * (hit_count_ + take_.size) * take_.inner;
    threads = threads_for(work, threads);
    const int64_t pieces_per_task = max(1, kTaskSize / kPiece / take_.inner);
    parallel_ranges(take_.outer * piece_count_, pieces_per_task, threads,
                    [&](int64_t begin, int64_t end) {
                      for (int64_t i = begin; i < end; ++i) write_piece(i);
                    });
    const int64_t rows = take_.outer * take_.size;
    const int64_t rows_per_task = max(1, int64_t(rows * (kTaskSize / work)));
    parallel_ranges(rows, rows_per_task, threads, [&](int64_t begin, int64_t end) {
      for (int64_t outer = begin / take_.size; outer * take_.size < end; ++outer) {
        const int64_t base = outer * take_.size;
        write_rows(outer, max(begin - base, 0), min(end - base, take_.size));
      }
    });
  }

 private:
  struct Piece {
    int64_t begin, count;
  };

  bool starts_long_row(int64_t h) const {
    return h + kPiece < hit_count_ && hits_[h + kPiece].row == hits_[h].row;
  }

  int64_t first_hit(int64_t row) const {
    return bisect(hit_count_, [&](int64_t h) { return hits_[h].row < row; });
  }

  // Returns where the hits of the row that starts at `h` end.
  int64_t row_end(int64_t h) const {
    const int64_t row = hits_[h].row;
    if (starts_long_row(h)) return first_hit(row + 1);
    while (h < hit_count_ && hits_[h].row == row) ++h;
    return h;
  }

  int64_t find_pieces() {
    int64_t count = 0;
    for (int64_t h = 0; h < hit_count_;) {
      if (!starts_long_row(h)) {
        ++h;
        continue;
      }
      const int64_t end = row_end(h);
      for (; h < end; h = min(h + kPiece, end)) pieces_[count++] = {h, min(kPiece, end - h)};
    }
    return count;
  }

  Terms terms(int64_t begin, int64_t count) const {
    return {&hits_[begin], take_.weights ? &weights_[begin] : nullptr, count};
  }

  const T* grad(int64_t outer) const {
    return static_cast<const T*>(take_.grad) + outer * take_.outer_stride;
  }

  void write_piece(int64_t i) const {
    const Piece piece = pieces_[i % piece_count_];
    sum_slices(grad(i / piece_count_), take_.slice_stride, terms(piece.begin, piece.count),
               &partial_[i * take_.inner], take_.inner);
  }

  void write_rows(int64_t outer, int64_t row, int64_t end_row) const {
    const int64_t width = take_.inner;
    T* const table = static_cast<T*>(take_.out) + outer * take_.size * width;
    // One fill, which stays in cache, is cheaper than one for each gap between rows with hits.
    const Base<T> base = base_of<T>(take_).from(outer * take_.size * width);
    const size_t bytes = (end_row - row) * width * sizeof(T);
    if (base.values) {
      __builtin_memcpy(table + row * width, base.values + row * width, bytes);
    } else {
      __builtin_memset(table + row * width, 0, bytes);
    }
    for (int64_t h = first_hit(row), end; h < hit_count_ && hits_[h].row < end_row; h = end) {
      T* const out = table + hits_[h].row * width;
      const Base<T> own = base.from(hits_[h].row * width);
      end = row_end(h);
      if (end - h > kPiece) {
        const int64_t first = bisect(piece_count_, [&](int64_t i) { return pieces_[i].begin < h; });
        sum_pieces(&partial_[(outer * piece_count_ + first) * width], divide_up(end - h, kPiece),
                   out, width, own);
      } else {
        sum_slices(grad(outer), take_.slice_stride, terms(h, end - h), out, width, own);
      }
    }
  }

  const Take& take_;
  Buffer<Hit> hits_;
  int64_t hit_count_;
  Buffer<float> weights_;
  Buffer<Piece> pieces_;
  int64_t piece_count_;
  Buffer<float> partial_;
};

// For thin slices, sorting costs more than the sums. This adds them into float64 sums for a whole
// table instead, where those take no more memory than the sort would.
template <class T>
class RunningSum {
 public:
  static bool suits(const Take& take) {
    return !take.sources && take.inner < 8 && take.size * take.inner <= 4 * take.count;
  }

  explicit RunningSum(const Take& take)
      : take_(take),
        cells_(take.size * take.inner),
        stride_(cells_ + 16),  // Keeps the threads' sums on different cache lines.
        in_range_(all_in_range(take)),
        resolved_(in_range_ ? 0 : take.count) {
    if (!in_range_) resolve_rows(take, resolved_.data());
  }

  void run(int threads) const {
    threads = threads_for(double(take_.outer) * (take_.count * take_.inner + cells_), threads);
    if (take_.outer == 1) {
      split_indices(threads);
    } else {
      split_tables(threads);
    }
  }

 private:
  // Each part of the indices has its own sums, so there are several only if the table is small.
  void split_indices(int threads) const {
    const int64_t most = max(1, min(64, take_.count / max(4 * kTaskSize, 16 * cells_)));
    const int64_t step = divide_up(take_.count, most), parts = divide_up(take_.count, step);
    const Buffer<double> sums(parts * stride_);
    parallel_ranges(take_.count, step, threads, [&](int64_t begin, int64_t end) {
      sum(0, begin, end, &sums[begin / step * stride_]);
    });
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t cell = 0; cell < cells_; ++cell) sums[cell] += sums[part * stride_ + cell];
    }
    write(0, sums.data());
  }

  // The tables are independent, so how they are shared out does not change the result.
  void split_tables(int threads) const {
    const int64_t step = divide_up(take_.outer, threads);
    const Buffer<double> sums(divide_up(take_.outer, step) * stride_);
    parallel_ranges(take_.outer, step, threads, [&](int64_t begin, int64_t end) {
      double* const own = &sums[begin / step * stride_];
      for (int64_t outer = begin; outer < end; ++outer) {
        sum(outer, 0, take_.count, own);
        write(outer, own);
      }
    });
  }

  [[gnu::flatten]] void sum(int64_t outer, int64_t begin, int64_t end, double* sums) const {
    const T* grad = static_cast<const T*>(take_.grad) + outer * take_.outer_stride;
    const int64_t* rows = in_range_ ? take_.index : resolved_.data();
    const auto add = [&](int64_t width) {
      for (int64_t h = begin; h < end; ++h) {
        // Another thread may have changed the index since its check.
        const int64_t row = rows[h];
        if (uint64_t(row) >= uint64_t(take_.size)) continue;
        const T* slice = grad + h * take_.slice_stride;
        for (int64_t i = 0; i < width; ++i) sums[row * width + i] += load_one(slice + i);
      }
    };
    __builtin_memset(sums, 0, cells_ * sizeof(double));
    take_.inner == 1 ? add(1) : add(take_.inner);
  }

  void write(int64_t outer, const double* sums) const {
    T* const out = static_cast<T*>(take_.out) + outer * cells_;
    store_doubles(out, sums, cells_, base_of<T>(take_).from(outer * cells_));
    if (take_.padding < 0) return;
    __builtin_memset(out + take_.padding * take_.inner, 0, take_.inner * sizeof(T));
  }

  const Take& take_;
  const int64_t cells_, stride_;
  const bool in_range_;
  Buffer<int64_t> resolved_;
};

}  // namespace

void take_backward(const Take& take, int threads) {
  if (take.outer == 0 || take.size == 0 || take.inner == 0) return;
  with_type(take.type, [&](auto zero) {
    using T = decltype(zero);
    if (RunningSum<T>::suits(take)) {
      RunningSum<T>(take).run(threads);
    } else {
      SortedSum<T>(take).run(threads);
    }
  });
}

}  // namespace halfwise::HALFWISE_TARGET
