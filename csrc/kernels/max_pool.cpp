// Max pooling of channels-last images. Backward gathers: each pixel sums the windows that chose it.
#include "kernels/max_pool.h"
#include "kernels/work.h"
#include "simd/memory.h"

namespace halfwise::HALFWISE_TARGET {
namespace {

struct Range {
  int64_t begin, end;
};

// The places in a window that lie inside the image.
Range inside(const PoolAxis& axis, int64_t window) {
  const int64_t start = window * axis.stride - axis.padding;
  return {max(0, -start), min(axis.window, axis.size - start)};
}

// The windows that cover a pixel.
Range covering(const PoolAxis& axis, int64_t pixel) {
  const int64_t at = pixel + axis.padding;
  return {at < axis.window ? 0 : (at - axis.window) / axis.stride + 1,
          min(axis.windows, at / axis.stride + 1)};
}

// As in PyTorch, the first of equal values wins, and so does the last NaN.
template <class T>
[[gnu::flatten, gnu::noinline]] void pool_row(const Pool pool, const T* image, int64_t y, T* out,
                                              uint16_t* choices) {
  const PoolAxis down = pool.down, across = pool.across;
  const int64_t channels = pool.channels, top = y * down.stride - down.padding;
  const Range rows = inside(down, y);
  for (int64_t x = 0; x < across.windows; ++x) {
    const Range columns = inside(across, x);
    const int64_t left = x * across.stride - across.padding;
    for_each_vector(0, channels, [&](int64_t c, int n) {
      Floats best = splat(-__builtin_inff());
      Words choice = splat_word(rows.begin * across.window + columns.begin);
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        for (int64_t j = columns.begin; j < columns.end; ++j) {
          const Floats value = load(image + ((top + i) * across.size + left + j) * channels + c, n);
          const Words place = splat_word(i * across.window + j);
          choice = value > best ? place : value == value ? choice : place;
          best = value == value ? larger(value, best) : value;
        }
      }
      store(out + x * channels + c, best, n);
      store_bits(choices + x * channels + c, narrow(choice), n);
    });
  }
}

template <class T>
[[gnu::flatten, gnu::noinline]] void gather_row(const Pool pool, const T* grad,
                                                const uint16_t* choices, int64_t y, T* out) {
  const PoolAxis down = pool.down, across = pool.across;
  const int64_t channels = pool.channels;
  const Range rows = covering(down, y);
  for (int64_t x = 0; x < across.size; ++x) {
    const Range columns = covering(across, x);
    for_each_vector(0, channels, [&](int64_t c, int n) {
      Floats sum{};
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        const int64_t first = (y + down.padding - i * down.stride) * across.window;
        for (int64_t j = columns.begin; j < columns.end; ++j) {
          const int64_t at = (i * across.windows + j) * channels + c;
          const uint32_t place = first + x + across.padding - j * across.stride;
          const Words choice = widen(load_bits<Shorts>(choices + at, n));
          sum += choice == place ? load(grad + at, n) : Floats{};
        }
      }
      store(out + x * channels + c, sum, n);
    });
  }
}

// Calls `body(image, y)` for each of the `height` rows of each image.
template <class Body>
void for_each_row(const Pool& pool, int64_t height, int threads, Body body) {
  const int64_t row = pool.across.size * pool.channels, rows = pool.batch * height;
  threads = threads_for(4.0 * rows * row, threads);
  parallel_ranges(rows, divide_up(kTaskSize, row), threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i / height, i % height);
  });
}

}  // namespace

void max_pool_forward(const Pool& pool, const void* input, void* out, uint16_t* choices,
                      int threads) {
  with_half(pool.type, [&](auto half) {
    using T = decltype(half);
    const int64_t image_size = pool.down.size * pool.across.size * pool.channels;
    for_each_row(pool, pool.down.windows, threads, [&](int64_t image, int64_t y) {
      const int64_t at = (image * pool.down.windows + y) * pool.across.windows * pool.channels;
      pool_row(pool, static_cast<const T*>(input) + image * image_size, y,
               static_cast<T*>(out) + at, choices + at);
    });
  });
}

void max_pool_backward(const Pool& pool, const void* grad, const uint16_t* choices, void* out,
                       int threads) {
  with_half(pool.type, [&](auto half) {
    using T = decltype(half);
    const int64_t pooled_size = pool.down.windows * pool.across.windows * pool.channels;
    for_each_row(pool, pool.down.size, threads, [&](int64_t image, int64_t y) {
      const int64_t at = (image * pool.down.size + y) * pool.across.size * pool.channels;
      gather_row(pool, static_cast<const T*>(grad) + image * pooled_size,
                 choices + image * pooled_size, y, static_cast<T*>(out) + at);
    });
  });
}

}  // namespace halfwise::HALFWISE_TARGET
