cmake_minimum_required(VERSION 3.21...3.31)
project(halfwise LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(WARNING "halfwise's kernels need GCC or Clang. Its slower PyTorch code will be used.")
  return()
endif()

# On macOS a second OpenMP runtime beside torch's aborts the process.
include(CMakeDependentOption)
cmake_dependent_option(HALFWISE_OPENMP "Use threads if OpenMP is found" ON "NOT APPLE" OFF)
option(HALFWISE_SAMPLE "Build the program in tests/kernels/sample.cpp, not the module" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The one list of kernels comes from the HALFWISE_KERNEL lines in their headers.
file(GLOB sources CONFIGURE_DEPENDS csrc/kernels/*.cpp)
file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/csrc csrc/kernels/*.h)
foreach(header IN LISTS headers)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/${header})
  file(READ csrc/${header} text)
  string(REGEX MATCHALL "\nHALFWISE_KERNEL\\([ \n]*[A-Za-z0-9_]+" found "${text}")
  if(found)
    string(APPEND includes "#include \"${header}\"\n")
    list(TRANSFORM found REPLACE ".*[( \n](.+)" " each(\\1)")
    string(APPEND entries ${found})
  endif()
endforeach()
file(CONFIGURE OUTPUT generated/kernel_list.h
  CONTENT "#pragma once\n${includes}#define HALFWISE_EACH_KERNEL(each)${entries}\n")
include_directories(csrc ${PROJECT_BINARY_DIR}/generated)

add_library(kernels STATIC csrc/dispatch.cpp csrc/indices.cpp csrc/system.cpp)
target_compile_options(kernels PRIVATE -Wall -Wextra)

if(HALFWISE_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(kernels PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "Building without OpenMP: halfwise's kernels will use one thread.")
endif()

# Compiles every kernel in the namespace `name`, with the flags that follow it.
function(add_instruction_set name)
  add_library(${name} OBJECT ${sources})
  target_compile_definitions(${name} PRIVATE
    HALFWISE_TARGET=${name} HALFWISE_TARGET_NAME="${name}" HALFWISE_TARGET_${name})
  # The source says where a multiplication and an addition may be fused.
  target_compile_options(${name} PRIVATE
    -Wall -Wextra -fno-fast-math -ffp-contract=off -fno-math-errno ${ARGN})
  # Otherwise GCC sorts the operations on a pack back into one vector after another.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  # Clang's `flatten` goes one call deep, which would leave packs passing through memory.
  target_compile_options(${name} PRIVATE
    "$<$<CXX_COMPILER_ID:Clang,AppleClang>:SHELL:-mllvm -inline-threshold=2000>")
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(portable)

# Ask the compiler, since CMAKE_SYSTEM_PROCESSOR can name the host when it builds for another.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" HALFWISE_X86)
if(HALFWISE_X86)
  target_compile_definitions(kernels PRIVATE HALFWISE_X86)
  set(avx2_flags -mavx2 -mf16c -mfma)
  add_instruction_set(avx2 ${avx2_flags})
  # Otherwise GCC copies a pack through the stack in half vectors, and stalls on reading it back.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mmove-max=256 HALFWISE_MOVE_MAX)
  if(HALFWISE_MOVE_MAX)
    target_compile_options(avx2 PRIVATE -mmove-max=256 -mstore-max=256)
  endif()
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  # GCC 12 warns about its own AVX-512 header.
  target_compile_options(avx512 PRIVATE
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
endif()

if(HALFWISE_SAMPLE)
  add_executable(sample tests/kernels/sample.cpp)
  target_link_libraries(sample PRIVATE kernels)
  return()
endif()

find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
# Optimised for size, the module would take twice as long to read a long list of structs.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_DOMAIN halfwise
  csrc/module.cpp csrc/survey.cpp)
target_link_libraries(_native PRIVATE kernels)
install(TARGETS _native LIBRARY DESTINATION halfwise/kernels)
