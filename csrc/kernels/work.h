// Scratch memory, and the division of work into tasks.
//
// How a sum is split depends only on the data, so any number of threads gives the same bits.
#pragma once

#include "system.h"

namespace halfwise::HALFWISE_TARGET {

// Elements in a task: enough to hide the cost of handing it out.
constexpr int64_t kTaskSize = 1 << 14;

inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Less work than this is done before other threads would wake.
inline int threads_for(double elements, int threads) {
  return elements < 4 * kTaskSize ? 1 : threads;
}

// An uninitialised array of a trivial type.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(static_cast<T*>(allocate(count, sizeof(T)))) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { release(data_); }
  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  T* data_;
};

// Calls `body(task)` for tasks 0..count-1. It must not throw, so it must not allocate.
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  const auto run = [](const void* context, int64_t task) noexcept {
    (*static_cast<const Body*>(context))(task);
  };
  run_tasks(count, threads, run, &body);
}

// Calls `body(begin, end)` for runs of `step` items that cover 0..count-1.
template <class Body>
void parallel_ranges(int64_t count, int64_t step, int threads, const Body& body) {
  parallel_for(divide_up(count, step), threads,
               [&](int64_t task) { body(task * step, min(count, (task + 1) * step)); });
}

// Returns the first i in 0..count for which `before(i)` is false.
template <class Predicate>
int64_t bisect(int64_t count, Predicate before) {
  int64_t low = 0, high = count;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A list of tensors (anything with a `size`), cut into chunks that are numbered through the list.
template <class Tensor>
class Chunks {
 public:
  Chunks(const Tensor* tensors, int64_t count)
      : tensors_(tensors), count_(count), first_(count + 1) {
    first_[0] = 0;
    for (int64_t i = 0; i < count; ++i) {
      first_[i + 1] = first_[i] + divide_up(tensors[i].size, kTaskSize);
      elements_ += tensors[i].size;
    }
  }

  int64_t first(int64_t tensor) const { return first_[tensor]; }
  int64_t total() const { return first_[count_]; }

  // Calls `body(chunk, tensor, begin, end)` for each chunk.
  template <class Body>
  void run(int threads, const Body& body) const {
    parallel_for(total(), threads_for(elements_, threads), [&](int64_t chunk) {
      const int64_t tensor = bisect(count_, [&](int64_t i) { return first_[i + 1] <= chunk; });
      const int64_t begin = (chunk - first_[tensor]) * kTaskSize;
      body(chunk, tensor, begin, min(begin + kTaskSize, tensors_[tensor].size));
    });
  }

 private:
  const Tensor* tensors_;
  int64_t count_, elements_ = 0;
  Buffer<int64_t> first_;
};

}  // namespace halfwise::HALFWISE_TARGET
