// A block of the right factor stays in the second-level cache while the left one streams past it.
#include "kernels/product.h"
#include "kernels/tiles.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

constexpr int64_t kDepth = 768, kColumns = 384;  // The right factor's block.
constexpr int64_t kRows = 96;                    // The left factor's.

const BFloat16* at(const Factor& factor, int64_t row, int64_t column) {
  const int64_t offset = row * factor.row_stride + column * factor.column_stride;
  return static_cast<const BFloat16*>(factor.data) + offset;
}

template <bool kPairs>
Left pack_left(const Factor& left, const BFloat16* from, int64_t rows, int64_t depth, float* to) {
  if (left.column_stride == 1) {
    const int64_t stride = odd_stride(words_for<kPairs>(depth));
    for (int64_t i = 0; i < rows; ++i) {
      to_words<kPairs>(from + i * left.row_stride, depth, to + i * stride);
    }
    return {to, stride, 1};
  }
  const int64_t stride = odd_stride(kRows);
  for (int64_t k = 0; k < depth; k += 1 + kPairs) {
    const BFloat16* line = from + k * left.column_stride;
    for_each_vector(0, rows, [&](int64_t i, int n) {
      prefetch(line, Place<1>{i}, 16 * left.column_stride);
      Floats x = load(line + i, n);
      if constexpr (kPairs) {
        prefetch(line, Place<1>{i}, 17 * left.column_stride);
        const Floats next = k + 1 < depth ? load(line + left.column_stride + i, n) : Floats{};
        x = Floats(Words(x) >> 16 | Words(next));
      }
      store(to + words_for<kPairs>(k) * stride + i, x);
    });
  }
  return {to, 1, stride};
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

// `first` is the tile at the block's corner.
template <bool kPairs>
void multiply_block(const Tile& first, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; i += kTileRows) {
    const int64_t height = min(kTileRows, rows - i);
    for (int64_t j = 0; j < columns; j += kPanel) {
      Tile tile = first;
      tile.left.words += i * first.left.row_stride;
      tile.right += j * first.depth;
      tile.out += i * first.out_stride + j;
      // The sums of the tile below are fetched while this row of tiles is computed.
      for (int64_t row = kTileRows; row < 2 * kTileRows; ++row) {
        prefetch(tile.out, Place<kTileVectors>{0}, row * first.out_stride);
      }
      if (columns - j < kPanel) {
        multiply_edge<kPairs>(tile, height, columns - j);
      } else {
        multiply_part<kPairs>(tile, height, kTileVectors);
      }
    }
  }
}

struct Scratch {
  float *left, *right;
};

template <bool kPairs>
void multiply_all(const Product& p, int threads) {
  // How the result is shared out changes no sum.
  const int64_t width =
      divide_up(divide_up(p.columns, divide_up(p.columns, kColumns)), kPanel) * kPanel;
  const int64_t across = divide_up(p.columns, width);
  int64_t down = 1;
  while (across * down < 8 * threads && across * down % threads && p.rows / (down + 1) >= 48)
    ++down;
  const int64_t height = divide_up(divide_up(p.rows, down), kTileRows) * kTileRows;
  const int64_t step = divide_up(divide_up(p.depth, divide_up(p.depth, kDepth)), 2) * 2;

  const auto lay_out = [&](Room& room) {
    const int64_t words = words_for<kPairs>(step);
    float* const left = room.take(odd_stride(kRows) * odd_stride(words));
    return Scratch{left, room.take(Right::size(words, width))};
  };
  const auto run = [&](Scratch scratch, int64_t task) {
    const int64_t top = task / across * height, bottom = min(p.rows, top + height);
    const int64_t j = task % across * width, columns = min(width, p.columns - j);
    for (int64_t k = 0; k < p.depth; k += step) {
      const int64_t depth = min(step, p.depth - k);
      const Right right{scratch.right, words_for<kPairs>(depth)};
      if (p.right.column_stride == 1) {
        pack_rows<kPairs>(at(p.right, k, j), p.right.row_stride, depth, columns, right);
      } else {
        pack_columns<kPairs>(at(p.right, k, j), p.right.column_stride, depth, columns, right);
      }
      for (int64_t i = top; i < bottom; i += kRows) {
        const int64_t rows = min(kRows, bottom - i);
        const Left left = pack_left<kPairs>(p.left, at(p.left, i, k), rows, depth, scratch.left);
        float* const out = p.out + i * p.out_stride + j;
        multiply_block<kPairs>({left, right.words, right.depth, out, p.out_stride, p.adds || k > 0},
                               rows, columns);
      }
    }
  };
  parallel_with_room(across * divide_up(p.rows, height), threads, lay_out, run);
}

}  // namespace

void wide_product(const Product& problem, int threads) {
  threads = threads_for(double(problem.rows) * problem.depth * problem.columns / 64, threads);
  if constexpr (kMayMultiplyPairs) {
    if (multiplies_pairs()) return multiply_all<true>(problem, threads);
  }
  multiply_all<false>(problem, threads);
}

}  // namespace halfwise::HALFWISE_TARGET
