// What the families' headers share.
//
// Code built for every instruction set includes them, so they hold plain data only. The linker
// keeps one copy of an inline function, and that could be the one that needs AVX-512.
#pragma once

#include <cstdint>

// Declares a kernel by its name and parameters. CMake lists the lines in csrc/kernels/*.h that
// start with this, and the table and the Python bindings follow from that list.
#define HALFWISE_KERNEL(name, ...) using name##_signature = void(__VA_ARGS__)

namespace halfwise {

enum class Type { kFloat32, kFloat16, kBFloat16 };

struct Span {
  Type type;
  const void* data;
  int64_t size;
};

// Tells whether the processor has AVX-512's bfloat16 dot product.
bool multiplies_pairs();

}  // namespace halfwise
