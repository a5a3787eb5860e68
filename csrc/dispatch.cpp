// Finds out which instruction sets the processor and the operating system support.
#include "kernels/table.h"

#ifdef HALFWISE_X86
#include <cpuid.h>
#endif

namespace halfwise {
namespace portable {
extern const Kernels kKernels;
}

#ifdef HALFWISE_X86
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

struct Support {
  bool avx2 = false, avx512 = false, pairs = false;
};

bool has_all(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

Support detect() {
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d)) return {};
  if (!has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return {};
  // XCR0 tells which registers the operating system saves when it switches threads.
  unsigned saved, unused;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  Support support;
  support.avx2 = has_all(saved, 0x06) && has_all(b, bit_AVX2);
  support.avx512 = support.avx2 && has_all(saved, 0xe6) &&
                   has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  const bool has_more = a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d);
  support.pairs = support.avx512 && has_more && has_all(a, bit_AVX512BF16);
  return support;
}

}  // namespace
#endif

bool multiplies_pairs() {
#ifdef HALFWISE_X86
  static const bool has_instruction = detect().pairs;
  return has_instruction;
#else
  return false;
#endif
}

const Kernels* usable_kernels(int rank) {
#ifdef HALFWISE_X86
  static const Support support = detect();
  if (support.avx512 && rank-- == 0) return &avx512::kKernels;
  if (support.avx2 && rank-- == 0) return &avx2::kKernels;
#endif
  return rank == 0 ? &portable::kKernels : nullptr;
}

}  // namespace halfwise
