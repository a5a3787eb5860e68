// The table of kernels that each instruction set fills in.
#pragma once

#include "kernel_list.h"  // CMake writes it.

namespace halfwise {

struct Kernels {
  const char* name;
#define HALFWISE_FIELD(kernel) kernel##_signature* kernel;
  HALFWISE_EACH_KERNEL(HALFWISE_FIELD)
};

// Returns the `rank`-th best table that this machine can run, or null past the last.
const Kernels* usable_kernels(int rank);

}  // namespace halfwise
