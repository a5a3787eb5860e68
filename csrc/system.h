// Threads and memory, from the system.
#pragma once

#include <cstddef>
#include <cstdint>

namespace halfwise {

using TaskFunction = void (*)(const void* context, int64_t task) noexcept;

// Runs tasks 0..count-1 in any order, on OpenMP's pool if the build has one.
void run_tasks(int64_t count, int threads, TaskFunction function, const void* context) noexcept;

bool has_threads();

// Differs between the threads of one `run_tasks`, and is below `threads` if it started any.
int thread_number() noexcept;

// Asks for huge pages, where they exist, inside a block that has not been touched yet.
void advise_huge_pages(void* start, size_t bytes) noexcept;

// Returns uninitialised memory that starts a cache line, or throws std::bad_alloc.
void* allocate(int64_t count, size_t item_bytes);
void release(void* memory) noexcept;

}  // namespace halfwise
