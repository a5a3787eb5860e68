// L2 norms. A chunk's squares are summed in float32, and again in float64 if they do not fit.
#include "kernels/norms.h"
#include "kernels/work.h"
#include "simd/math.h"
#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// In float64, no float32's square overflows or vanishes.
template <class T>
[[gnu::flatten]] double sum_wide_squares(const T* data, int64_t count) {
  Doubles low{}, high{};
  for_each_vector(0, count, [&](int64_t i, int n) {
    const Floats x = load(data + i, n);
    low = multiply_add(low_doubles(x), low_doubles(x), low);
    high = multiply_add(high_doubles(x), high_doubles(x), high);
  });
  return sum_lanes(low + high);
}

template <class T>
Pack<kPack> load_in_any_order(const T* data, Place<kPack> at) {
  return load(data, at);
}

// Each word holds two values, and taking them apart there saves the widening.
Pack<kPack> load_in_any_order(const BFloat16* data, Place<kPack> at) {
  return make_pack<kPack>([=](int k) {
    const Words pairs = load_bits<Words>(data + at.first + k / 2 * 2 * kLanes, kLanes);
    return Floats(k % 2 ? pairs & 0xffff0000 : pairs << 16);
  });
}

template <class T>
[[gnu::flatten]] double sum_squares(const T* data, int64_t count) {
  constexpr int64_t kRun = 16 * kPack * kLanes;  // Short, so that float32 drifts little.
  const int64_t whole = count / kRun * kRun;
  Doubles total{};
  Words seen{};
  for (int64_t begin = 0; begin < whole; begin += kRun) {
    Pack<kPack> sums{};
    for_each_pack(begin, begin + kRun, [&](Place<kPack> at) {
      prefetch(data, at);
      const Pack<kPack> x = load_in_any_order(data, at);
      sums = make_pack<kPack>([&](int k) { return multiply_add(x[k], x[k], sums[k]); });
      for (int k = 0; k < kPack; ++k) seen |= Words(x[k]);
    });
    total += fold_to_doubles(add_up(sums));
  }
  bool zero = true;
  for (int lane = 0; lane < kLanes; ++lane) zero &= seen[lane] << 1 == 0;
  // Beside 1e-25, all the squares that can have vanished are less than a rounding.
  const double sum = sum_lanes(total);
  if (!zero && !(sum > 1e-25 && __builtin_isfinite(sum))) return sum_wide_squares(data, count);
  return sum + sum_wide_squares(data + whole, count - whole);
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
