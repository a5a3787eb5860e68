// Dropout. An eager mask is the one that PyTorch would draw, so a seed means the same in every
// type. That of a compiled graph is a hash of its seed.
#include "kernels/dropout.h"
#include "kernels/random.h"
#include "kernels/work.h"
#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// The constants in this file are those that define MT19937. The compiler vectorises its loops.
constexpr int64_t kState = 624, kMiddle = 397;
constexpr int64_t kMostBlocks = 8;

// Continues the sequence in `words`, whose first kState are given, by `count` more.
void twist(uint32_t* words, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t joined = (words[i] & 0x80000000) | (words[i + 1] & 0x7fffffff);
    words[i + kState] = words[i + kMiddle] ^ joined >> 1 ^ (-(joined & 1) & 0x9908b0df);
  }
}

inline uint32_t tempered(uint32_t x) {
  x ^= x >> 11;
  x ^= x << 7 & 0x9d2c5680;
  x ^= x << 15 & 0xefc60000;
  return x ^ x >> 18;
}

// Each element takes two words, high then low, and is kept if their last 53 bits are below `limit`.
void decide(const uint32_t* __restrict words, uint64_t limit, uint8_t* __restrict out,
            int64_t count) {
  const uint32_t high_limit = limit >> 32, low_limit = limit;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t high = tempered(words[2 * i]) & 0x1fffff, low = tempered(words[2 * i + 1]);
    out[i] = int32_t(high) < int32_t(high_limit + (low < low_limit));
  }
}

template <class T>
[[gnu::flatten, gnu::noinline]] void apply(const T* input, const uint8_t* __restrict keep,
                                           float scale, T* out, int64_t count) {
  constexpr int64_t kRun = 512;
  alignas(64) float factors[kRun];
  for (int64_t first = 0; first < count; first += kRun) {
    const int64_t size = min(kRun, count - first);
    for (int64_t i = 0; i < size; ++i) factors[i] = float(int32_t(keep[first + i])) * scale;
    for_each_place(0, size, [&](auto at) {
      store(out + first, at, load(input + first, at) * load(factors, at));
    });
  }
}

}  // namespace

void draw_mask(Twister* state, double chance, uint8_t* out, int64_t count) {
  Twister& twister = *state;
  const double bound = chance * 0x1p53;
  const uint64_t limit = uint64_t(bound) + (double(uint64_t(bound)) < bound);
  alignas(64) uint32_t words[(kMostBlocks + 1) * kState];
  for (int64_t i = 0; i < kState; ++i) words[i] = twister.words[i];
  // Words from `next` to `end` are unused. The last kState before `end` are the generator's state.
  int64_t end = kState, next = max(0, min(kState, kState + 1 - twister.left));
  while (count > 0) {
    if (end - next < 2) {
      __builtin_memmove(words, words + end - kState, kState * sizeof *words);
      next -= end - kState;
      const int64_t blocks = min(kMostBlocks, divide_up(2 * count - (kState - next), kState));
      twist(words, blocks * kState);
      end = (blocks + 1) * kState;
    }
    const int64_t size = min(count, (end - next) / 2);
    decide(words + next, limit, out, size);
    next += 2 * size, out += size, count -= size;
  }
  for (int64_t i = 0; i < kState; ++i) twister.words[i] = words[end - kState + i];
  twister.next = next - (end - kState);
  twister.left = kState + 1 - twister.next;
}

void hash_mask(int64_t seed, int64_t limit, uint8_t* out, int64_t count, int threads) {
  const Random random(seed, 0, 0);
  parallel_ranges(count, kTaskSize, threads_for(count, threads), [&](int64_t begin, int64_t end) {
    constexpr int64_t kRun = 512;
    alignas(64) int32_t words[kRun];
    const int32_t bound = limit;
    for (int64_t first = begin; first < end; first += kRun) {
      const int64_t size = min(kRun, end - first);
      for (int64_t i = 0; i < size; i += kLanes) {
        const Words bits = random.words(first + i) & 0x3fffffff;
        __builtin_memcpy(words + i, &bits, sizeof bits);
      }
      uint8_t* __restrict run = out + first;
      for (int64_t i = 0; i < size; ++i) run[i] = words[i] < bound;
    }
  });
}

void apply_mask(const Span& input, const uint8_t* keep, float scale, void* out, int threads) {
  with_type(input.type, [&](auto type) {
    using T = decltype(type);
    threads = threads_for(input.size, threads);
    parallel_ranges(input.size, kTaskSize, threads, [&](int64_t begin, int64_t end) {
      apply(static_cast<const T*>(input.data) + begin, keep + begin, scale,
            static_cast<T*>(out) + begin, end - begin);
    });
  });
}

}  // namespace halfwise::HALFWISE_TARGET
