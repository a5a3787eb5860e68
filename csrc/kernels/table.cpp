#include "kernels/table.h"

namespace halfwise::HALFWISE_TARGET {

#define HALFWISE_DECLARE(kernel) kernel##_signature kernel;
HALFWISE_EACH_KERNEL(HALFWISE_DECLARE)

// Constant, so that loading the module runs no code of an instruction set that may be missing.
#define HALFWISE_ENTRY(kernel) kernel,
extern constexpr Kernels kKernels = {HALFWISE_TARGET_NAME, HALFWISE_EACH_KERNEL(HALFWISE_ENTRY)};

}  // namespace halfwise::HALFWISE_TARGET
