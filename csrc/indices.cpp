#include "indices.h"

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "system.h"

namespace halfwise {
namespace {

[[gnu::noinline]] int64_t resolve_outside(int64_t index, int64_t size, int mode) {
  if (size > 0 && mode == kClip) return index < 0 ? 0 : size - 1;
  if (size > 0 && mode == kWrap) {
    const int64_t rest = index % size;
    return rest < 0 ? rest + size : rest;
  }
  if (index < 0 && index >= -size) return index + size;
  throw std::out_of_range("index " + std::to_string(index) + " is out of range for size " +
                          std::to_string(size));
}

int64_t resolve(int64_t index, int64_t size, int mode) {
  return index >= 0 && index < size ? index : resolve_outside(index, size, mode);
}

int bit_width(int64_t value) { return value > 0 ? 64 - __builtin_clzll(value) : 0; }

// A stable counting sort by `bits` bits of the row, from bit `shift` up.
void sort_by_digit(const Hit* from, Hit* to, int64_t count, int shift, int bits) {
  const int64_t mask = (int64_t{1} << bits) - 1;
  std::vector<int64_t> next(mask + 1);
  for (int64_t i = 0; i < count; ++i) ++next[from[i].row >> shift & mask];
  int64_t total = 0;
  for (int64_t& place : next) total += std::exchange(place, total);
  for (int64_t i = 0; i < count; ++i) to[next[from[i].row >> shift & mask]++] = from[i];
}

}  // namespace

bool all_in_range(const Take& take) {
  return std::all_of(take.index, take.index + take.count,
                     [&](int64_t index) { return uint64_t(index) < uint64_t(take.size); });
}

void resolve_rows(const Take& take, int64_t* rows) {
  for (int64_t i = 0; i < take.count; ++i) rows[i] = resolve(take.index[i], take.size, take.mode);
}

int64_t sort_hits(const Take& take, Hit* hits) {
  // A large table is sorted in several passes, so that the counters never grow with it.
  const int row_bits = std::max(1, bit_width(take.size - 1));
  const int most_bits = std::clamp(bit_width(take.count) + 1, 8, 16);
  const int passes = (row_bits + most_bits - 1) / most_bits;
  const int bits = (row_bits + passes - 1) / passes;

  const std::unique_ptr<void, void (*)(void*)> spare(allocate(take.count, sizeof(Hit)), release);
  Hit *from = hits, *to = static_cast<Hit*>(spare.get());
  if (passes % 2) std::swap(from, to);  // So that the last pass writes to `hits`.
  int64_t count = 0;
  for (int64_t i = 0; i < take.count; ++i) {
    const int64_t row = resolve(take.index[i], take.size, take.mode);
    from[count] = {row, i};
    count += row != take.padding;
  }
  for (int pass = 0; pass < passes; ++pass) {
    sort_by_digit(from, to, count, pass * bits, bits);
    std::swap(from, to);
  }
  return count;
}

void check_targets(const CrossEntropy& problem) {
  for (int64_t row = 0; row < problem.rows; ++row) {
    const int64_t target = problem.target[row];
    if ((target < 0 || target >= problem.classes) && target != problem.ignore_index) {
      throw std::out_of_range("target " + std::to_string(target) + " is out of range for " +
                              std::to_string(problem.classes) + " classes");
    }
  }
}

void follow_sources(const Take& take, Hit* hits, int64_t count, float* weights) {
  for (int64_t h = 0; h < count; ++h) {
    if (take.weights) weights[h] = take.weights[hits[h].position];
    hits[h].position = take.sources[hits[h].position];
    if (uint64_t(hits[h].position) >= uint64_t(take.slices)) {
      throw std::out_of_range("a source is out of range for size " + std::to_string(take.slices));
    }
  }
}

}  // namespace halfwise
