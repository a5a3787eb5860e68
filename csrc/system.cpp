#include "system.h"

#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace halfwise {

void run_tasks(int64_t count, [[maybe_unused]] int threads, TaskFunction function,
               const void* context) noexcept {
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
    // Runs of neighbouring tasks keep two threads from faulting in the same huge page. The team is
    // always whole, since libgomp ends the threads that a smaller one leaves out.
    const int64_t run = 1 + count / (int64_t{threads} * 16);
#pragma omp parallel for num_threads(threads) schedule(dynamic, run)
    for (int64_t task = 0; task < count; ++task) function(context, task);
    return;
  }
#endif
  for (int64_t task = 0; task < count; ++task) function(context, task);
}

bool has_threads() {
#ifdef _OPENMP
  return true;
#else
  return false;
#endif
}

int thread_number() noexcept {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

void advise_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) noexcept {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + kPage - 1) / kPage * kPage;
  const uintptr_t last = (address + bytes) / kPage * kPage;
  // A refusal only costs speed.
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

constexpr std::align_val_t kCacheLine{64};

void* allocate(int64_t count, size_t item_bytes) {
  size_t bytes;
  if (__builtin_mul_overflow(count, item_bytes, &bytes)) throw std::bad_alloc();
  void* memory = ::operator new(bytes, kCacheLine);
  advise_huge_pages(memory, bytes);
  return memory;
}

void release(void* memory) noexcept { ::operator delete(memory, kCacheLine); }

}  // namespace halfwise
