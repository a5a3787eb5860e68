// Transposes a batch of 16-bit matrices, which turns images to or from channels-last.
#include "kernels/table.h"
#include "kernels/work.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

constexpr int64_t kSide = 8;
// A square of this side has whole cache lines both ways.
constexpr int64_t kBlock = 64;

using Line = uint16_t __attribute__((vector_size(2 * kSide)));

#ifdef __clang__
#define HALFWISE_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define HALFWISE_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Line{__VA_ARGS__})
#endif

// Three perfect shuffles transpose 8 x 8 values.
inline void transpose_square(const uint16_t* from, int64_t from_stride, uint16_t* to,
                             int64_t to_stride) {
  Line lines[kSide], next[kSide];
#pragma GCC unroll 8
  for (int i = 0; i < kSide; ++i) __builtin_memcpy(&lines[i], from + i * from_stride, sizeof(Line));
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
#pragma GCC unroll 4
    for (int i = 0; i < kSide / 2; ++i) {
      next[2 * i] = HALFWISE_SHUFFLE(lines[i], lines[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      next[2 * i + 1] = HALFWISE_SHUFFLE(lines[i], lines[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i) lines[i] = next[i];
  }
#pragma GCC unroll 8
  for (int i = 0; i < kSide; ++i) __builtin_memcpy(to + i * to_stride, &lines[i], sizeof(Line));
}

// A part of a matrix of `rows` x `columns`.
struct Block {
  int64_t top, bottom, left, right;
};

void transpose_block(const uint16_t* from, uint16_t* to, int64_t rows, int64_t columns,
                     const Block& block) {
  const auto [top, bottom, left, right] = block;
  if (bottom - top < kSide) {
    for (int64_t i = top; i < bottom; ++i) {
      for (int64_t j = left; j < right; ++j) to[j * rows + i] = from[i * columns + j];
    }
  } else if (right - left < kSide) {
    for (int64_t j = left; j < right; ++j) {
      for (int64_t i = top; i < bottom; ++i) to[j * rows + i] = from[i * columns + j];
    }
  } else {
    // The last square in each direction overlaps the one before.
    for (int64_t column = left; column < right; column += kSide) {
      const int64_t j = min(column, right - kSide);
      for (int64_t row = top; row < bottom; row += kSide) {
        const int64_t i = min(row, bottom - kSide);
        transpose_square(from + i * columns + j, columns, to + j * rows + i, rows);
      }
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
