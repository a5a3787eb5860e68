// A block of the right factor stays in the second-level cache while the left one streams past it.
// Each is widened as it is packed, so neither has a float32 copy.
#include "kernels/product.h"
#include "kernels/tiles.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

constexpr int64_t kDepth = 384, kColumns = 384;  // The right factor's block, in words.
constexpr int64_t kRows = 96;                    // The left factor's.
constexpr int64_t kMostHeight = 768;             // Of a task that holds its own sums.

template <class T>
const T* at(const Factor& factor, int64_t row, int64_t column) {
  const int64_t offset = row * factor.row_stride + column * factor.column_stride;
  return static_cast<const T*>(factor.data) + offset;
}

// The left factor's block, in strips of a tile's rows.
struct Strips {
  Left first;
  int64_t stride;

  static int64_t size(int64_t depth) { return kRows * odd_stride(depth + kLanes); }
  Left at(int64_t row) const {
    return {first.words + row / kTileRows * stride, first.row_stride, first.depth_stride};
  }
};

template <bool kPairs, class T>
Strips pack_left(const Factor& left, const T* from, int64_t rows, int64_t depth, float* to) {
  const int64_t line = odd_stride(words_for<kPairs>(depth) + kLanes), stride = kTileRows * line;
  if (left.column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i) {
      to_words<kPairs>(from + i * left.row_stride, depth, to + i * line);
    }
    return {{to, line, 1}, stride};
  }
  for (int64_t k = 0; k < depth; k += 1 + kPairs) {
    const T* const column = from + k * left.column_stride;
    for (int next = 0; next <= kPairs; ++next) {
      prefetch(column, Place<kRows / kLanes + 2>{0}, (16 + next) * left.column_stride);
    }
    // A vector may be longer than a strip is high. The next column overwrites what is spare.
    float* strip = to + words_for<kPairs>(k) * kTileRows;
    for (int64_t top = 0; top < rows; top += kTileRows, strip += stride) {
      for (int64_t i = 0; i < kTileRows && top + i < rows; i += kLanes) {
        const int n = min(kLanes, rows - top - i);
        Floats x = load(column + top + i, n);
        if constexpr (kPairs) {
          const T* const next = column + left.column_stride;
          x = Floats(Words(x) >> 16 | Words(k + 1 < depth ? load(next + top + i, n) : Floats{}));
        }
        store(strip + i, x);
      }
    }
  }
  return {{to, 1, kTileRows}, stride};
}

// `multiply_part` stores whole vectors, for which the last columns have no room.
template <bool kPairs>
void multiply_edge(Tile tile, int64_t rows, int64_t columns) {
  float room[kTileRows * kPanel] = {};
  float* const out = tile.out;
  const int64_t stride = tile.out_stride;
  for (int64_t i = 0; tile.adds && i < rows; ++i) {
    convert(out + i * stride, room + i * kPanel, columns);
  }
  tile.out = room;
  tile.out_stride = kPanel;
  multiply_part<kPairs>(tile, rows, divide_up(columns, kLanes));
  for (int64_t i = 0; i < rows; ++i) convert(room + i * kPanel, out + i * stride, columns);
}

// `tile` is the strip's first. The rows of `soon` are fetched along the way.
template <bool kPairs, class T>
void multiply_strip(Tile tile, int64_t rows, int64_t columns, const T* soon, int64_t stride) {
  for (int64_t j = 0; j < columns; j += kPanel) {
    for (int64_t i = 0; i < rows; ++i) prefetch(soon, Place<kTileVectors>{j}, i * stride);
    if (columns - j < kPanel) return multiply_edge<kPairs>(tile, rows, columns - j);
    multiply_part<kPairs>(tile, rows, kTileVectors);
    tile.right += kPanel * tile.depth;
    tile.out += kPanel;
  }
}

// Returns the least multiple of `unit` that covers `size` in `count` parts.
int64_t part_of(int64_t size, int64_t count, int64_t unit) {
  return divide_up(divide_up(size, count), unit) * unit;
}

// The part of the result that one task makes. How the result is shared out changes no sum.
struct Share {
  int64_t height, width;
};

// Each task packs its own rows and columns, so shares are as large as keeps every thread busy.
Share share_for(const Product& p, int64_t most_height, int threads) {
  constexpr double kPacking = 8;  // The time to pack a value, in multiplications.
  const int64_t least_down = divide_up(p.rows, most_height);
  const int64_t least_across = divide_up(p.columns, kColumns);
  Share best{};
  double least_time = 0;
  for (int64_t down = least_down; down < least_down + threads; ++down) {
    const int64_t across = part_of(down * least_across, 1, threads) / down;
    const Share s{part_of(p.rows, down, kTileRows), part_of(p.columns, across, kPanel)};
    const int64_t tasks = divide_up(p.rows, s.height) * divide_up(p.columns, s.width);
    const double each = double(s.height) * s.width + kPacking * (s.height + s.width);
    const double time = divide_up(tasks, threads) * each;
    if (!best.height || time < least_time) best = s, least_time = time;
  }
  return best;
}

struct Scratch {
  float *left, *right;
  Sums sums;
};

template <class T>
void round_rows(Sums sums, int64_t rows, int64_t columns, const T* bias, T* out, int64_t stride) {
  for (int64_t i = 0; i < rows; ++i) {
    for_each_place(0, columns, [&](auto place) {
      const auto sum = load(sums.row(i), place);
      store(out + i * stride, place, bias ? sum + load(bias, place) : sum);
    });
  }
}

// A float32 result holds its own sums. A half one's are in scratch memory until they are whole.
template <bool kPairs, class T>
void multiply_all(const Product& p, bool rounds, const T* bias, bool adds, int threads) {
  threads = threads_for(double(p.rows) * p.depth * p.columns / 64, threads);
  const int64_t step = part_of(p.depth, divide_up(words_for<kPairs>(p.depth), kDepth), 2);
  const bool holds_all = rounds && step < p.depth;
  const Share share = share_for(p, holds_all ? kMostHeight : p.rows, threads);
  const int64_t across = divide_up(p.columns, share.width);

  const auto lay_out = [&](Room& room) {
    const int64_t words = words_for<kPairs>(step);
    float* const left = room.take(Strips::size(words));
    float* const right = room.take(Right::size(words, share.width));
    return Scratch{left, right,
                   room.sums(holds_all ? share.height : rounds * kTileRows, share.width)};
  };
  const auto run = [&](Scratch scratch, int64_t task) {
    const int64_t top = task / across * share.height, bottom = min(p.rows, top + share.height);
    const int64_t j = task % across * share.width, columns = min(share.width, p.columns - j);
    for (int64_t k = 0; k < p.depth; k += step) {
      const int64_t depth = min(step, p.depth - k);
      const Right right{scratch.right, words_for<kPairs>(depth)};
      if (p.right.column_stride == 1) {
        pack_rows<kPairs>(at<T>(p.right, k, j), p.right.row_stride, depth, columns, right);
      } else {
        pack_columns<kPairs>(at<T>(p.right, k, j), p.right.column_stride, depth, columns, right);
      }
      Strips left{};
      for (int64_t i = top; i < bottom; i += kTileRows) {
        const int64_t rows = min(kTileRows, bottom - i), corner = i * p.out_stride + j;
        if ((i - top) % kRows == 0) {
          const int64_t count = min(kRows, bottom - i);
          left = pack_left<kPairs>(p.left, at<T>(p.left, i, k), count, depth, scratch.left);
        }
        const Sums sums = rounds
                              ? Sums{scratch.sums.row(holds_all ? i - top : 0), scratch.sums.stride}
                              : Sums{static_cast<float*>(p.out) + corner, p.out_stride};
        const Tile tile{left.at((i - top) % kRows),
                        right.words,
                        right.depth,
                        sums.values,
                        sums.stride,
                        adds || k > 0};
        if (rounds && k + depth == p.depth) {
          T* const out = static_cast<T*>(p.out) + corner;
          multiply_strip<kPairs>(tile, rows, columns, out, p.out_stride);
          round_rows(sums, rows, columns, bias ? bias + j : bias, out, p.out_stride);
        } else {
          multiply_strip<kPairs>(tile, rows, columns, sums.values, sums.stride);
        }
      }
    }
  };
  parallel_with_room(across * divide_up(p.rows, share.height), threads, lay_out, run);
}

void multiply_any(const Product& p, bool rounds, const void* bias, bool adds, int threads) {
  with_words(p.type, [&](auto half, auto pairs) {
    using T = decltype(half);
    multiply_all<decltype(pairs)::value>(p, rounds, static_cast<const T*>(bias), adds, threads);
  });
}

}  // namespace

void wide_product(const Product& problem, bool adds, int threads) {
  multiply_any(problem, false, nullptr, adds, threads);
}

void rounded_product(const Product& problem, const void* bias, int threads) {
  multiply_any(problem, true, bias, false, threads);
}

}  // namespace halfwise::HALFWISE_TARGET
