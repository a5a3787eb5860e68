// GELU and its gradient, in forms that do not cancel in the negative tail.
#include "kernels/gelu.h"
#include "kernels/work.h"
#include "simd/math.h"
#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

// The normal distribution function.
template <int N>
Curve<N> normal(const Pack<N>& x) {
  // The tail beyond |x| is e t P(t). P is a minimax fit, to a relative error of 2e-7.
  constexpr float kTerms[] = {0.0356769525f, -0.157212481f, 0.206370234f, -0.0536994822f,
                              0.128570214f,  0.0999108329f, 0.120754391f, 0.119629271f};
  const Pack<N> e = exp_nonpositive(x * x * -0.5f);
  const Pack<N> t = reciprocal(multiply_add(magnitude(x), 0.3f, 1.f));
  Pack<N> fit = multiply_add(t, kTerms[0], kTerms[1]);
#pragma GCC unroll 6
  for (int i = 2; i < 8; ++i) fit = multiply_add(fit, t, kTerms[i]);
  const Pack<N> tail = e * t * fit;
  return {make_pack<N>([&](int k) { return x[k] < 0 ? tail[k] : 1.f - tail[k]; }),
          e * 0.3989422804014327f};
}

// Its stand-in, (1 + tanh(u)) / 2, which is the sigmoid of 2u.
template <int N>
Curve<N> nearly_normal(const Pack<N>& x) {
  constexpr float kLinear = 1.5957691216057308f, kCubic = kLinear * 0.044715f;
  // The limit keeps a slope of zero from meeting an infinite square.
  const Pack<N> whole = x * x;
  const Pack<N> square = make_pack<N>([&](int k) { return whole[k] > 1e4f ? 1e4f : whole[k]; });
  const Curve<N> curve = sigmoid(x * multiply_add(square, kCubic, kLinear));
  return {curve.value, curve.slope * multiply_add(square, 3 * kCubic, kLinear)};
}

template <bool kTanhForm, class T>
[[gnu::flatten, gnu::noinline]] void run(const T* input, const T* grad, T* out, int64_t begin,
                                         int64_t end) {
  const auto curve_at = [](const auto& x) { return kTanhForm ? nearly_normal(x) : normal(x); };
  if (grad) {
    for_each_place(begin, end, [&](auto at) {
      const auto x = load(input, at);
      const auto curve = curve_at(x);
      store(out, at, multiply_add(x, curve.slope, curve.value) * load(grad, at));
    });
  } else {
    for_each_place(begin, end, [&](auto at) {
      const auto x = load(input, at);
      store(out, at, x * curve_at(x).value);
    });
  }
}

}  // namespace

// With a `grad`, the result is the input's gradient.
void gelu(const Span& input, bool tanh_form, const void* grad, void* out, int threads) {
  with_half(input.type, [&](auto half) {
    using T = decltype(half);
    threads = threads_for(input.size, threads);
    parallel_ranges(input.size, kTaskSize, threads, [&](int64_t begin, int64_t end) {
      (tanh_form ? run<true, T> : run<false, T>)(static_cast<const T*>(input.data),
                                                 static_cast<const T*>(grad), static_cast<T*>(out),
                                                 begin, end);
    });
  });
}

}  // namespace halfwise::HALFWISE_TARGET
