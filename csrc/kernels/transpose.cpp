// Transposes a batch of 16-bit matrices, which turns images to or from channels-last.
#include "kernels/transpose.h"
#include "kernels/work.h"
#include "simd/shuffle.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// A square of this side has whole cache lines both ways.
constexpr int64_t kBlock = 64;

// One instruction interleaves two lines of eight values anywhere, and of 32 with AVX-512.
using Narrow = uint16_t __attribute__((vector_size(16)));
using Wide = uint16_t __attribute__((vector_size(kLanes == 16 ? 64 : 16)));

template <class Line>
void transpose_square(const uint16_t* from, int64_t from_stride, uint16_t* to, int64_t to_stride) {
  constexpr int kSide = sizeof(Line) / 2;
  Line lines[kSide];
#pragma GCC unroll 32
  for (int i = 0; i < kSide; ++i) __builtin_memcpy(&lines[i], from + i * from_stride, sizeof(Line));
  transpose_lines(lines);
#pragma GCC unroll 32
  for (int i = 0; i < kSide; ++i) __builtin_memcpy(to + i * to_stride, &lines[i], sizeof(Line));
}

// A part of a matrix of `rows` x `columns`.
struct Block {
  int64_t top, bottom, left, right;
};

// Returns false, and does nothing, if the block is too thin for such squares.
template <class Line>
[[gnu::flatten]] bool by_squares(const uint16_t* from, uint16_t* to, int64_t rows, int64_t columns,
                                 const Block& block) {
  constexpr int64_t kSide = sizeof(Line) / 2;
  const auto [top, bottom, left, right] = block;
  if (min(bottom - top, right - left) < kSide) return false;
  // The last square in each direction overlaps the one before.
  for (int64_t column = left; column < right; column += kSide) {
    const int64_t j = min(column, right - kSide);
    for (int64_t row = top; row < bottom; row += kSide) {
      const int64_t i = min(row, bottom - kSide);
      transpose_square<Line>(from + i * columns + j, columns, to + j * rows + i, rows);
    }
  }
  return true;
}

void transpose_block(const uint16_t* from, uint16_t* to, int64_t rows, int64_t columns,
                     const Block& block) {
  if (by_squares<Wide>(from, to, rows, columns, block)) return;
  if (by_squares<Narrow>(from, to, rows, columns, block)) return;
  const auto [top, bottom, left, right] = block;
  if (bottom - top < right - left) {
    for (int64_t i = top; i < bottom; ++i) {
      for (int64_t j = left; j < right; ++j) to[j * rows + i] = from[i * columns + j];
    }
  } else {
    for (int64_t j = left; j < right; ++j) {
      for (int64_t i = top; i < bottom; ++i) to[j * rows + i] = from[i * columns + j];
    }
  }
}

}  // namespace

void transpose(const void* input, int64_t batch, int64_t rows, int64_t columns, void* out,
               int threads) {
  // The last block in each direction takes what is left over, so that it is not a sliver.
  const int64_t down = max(1, rows / kBlock), across = max(1, columns / kBlock);
  const int64_t size = rows * columns, step = max(1, kTaskSize * down * across / size);
  threads = threads_for(double(batch) * size, threads);
  parallel_ranges(batch * down * across, step, threads, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / (down * across) * size;
      const int64_t i = task / across % down, j = task % across;
      const Block block{i * kBlock, i + 1 < down ? (i + 1) * kBlock : rows, j * kBlock,
                        j + 1 < across ? (j + 1) * kBlock : columns};
      transpose_block(static_cast<const uint16_t*>(input) + first,
                      static_cast<uint16_t*>(out) + first, rows, columns, block);
    }
  });
}

}  // namespace halfwise::HALFWISE_TARGET
