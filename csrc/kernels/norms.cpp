// L2 norms. Squares are summed in float64, where no float32's square overflows or vanishes.
#include "kernels/table.h"
#include "kernels/work.h"
#include "simd/math.h"
#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

struct Squares {
  Doubles low{}, high{};

  void add(Floats x) {
    const Doubles a = low_doubles(x), b = high_doubles(x);
    low = multiply_add(a, a, low);
    high = multiply_add(b, b, high);
  }
};

template <class T>
[[gnu::flatten]] double sum_squares(const T* data, int64_t count) {
  constexpr int kSums = 4;  // Independent, to hide the latency of each addition.
  Squares sums[kSums];
  int64_t i = 0;
  for (; i + kSums * kLanes <= count; i += kSums * kLanes) {
    for (int k = 0; k < kSums; ++k) sums[k].add(load(data + i + k * kLanes));
  }
  for_each_vector(i, count, [&](int64_t at, int n) { sums[0].add(load(data + at, n)); });
  Doubles total{};
  for (const Squares& sum : sums) total += sum.low + sum.high;
  return sum_lanes(total);
}

}  // namespace

void norms(const Span* spans, int64_t count, double* out, int threads) {
  const Chunks<Span> chunks(spans, count);
  const Buffer<double> sums(chunks.total());
  chunks.run(threads, [&](int64_t chunk, int64_t tensor, int64_t begin, int64_t end) {
    with_type(spans[tensor].type, [&](auto zero) {
      const auto* data = static_cast<const decltype(zero)*>(spans[tensor].data);
      sums[chunk] = sum_squares(data + begin, end - begin);
    });
  });
  for (int64_t tensor = 0; tensor < count; ++tensor) {
    double sum = 0;
    for (int64_t i = chunks.first(tensor); i < chunks.first(tensor + 1); ++i) sum += sums[i];
    out[tensor] = __builtin_sqrt(sum);
  }
}

}  // namespace halfwise::HALFWISE_TARGET
