// Runs every portable kernel on fixed inputs and prints the results, one per line. Without Python
// for another architecture, this is how its build is compared with the one that pytest checks.
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "kernels.h"

using namespace halfwise;

namespace {

constexpr int kThreads = 2;
std::mt19937 generator;

// Values of any type, as their bits.
struct Array {
  Type type;
  std::vector<uint16_t> shorts;
  std::vector<uint32_t> words;

  // Magnitudes are in 1/4..4, unless `any_bits`.
  Array(Type type, size_t size, bool any_bits = false) : type(type) {
    for (size_t i = 0; i < size; ++i) {
      const uint32_t bits = generator();
      const uint32_t wide = any_bits ? bits : (bits & 0x81ffffff) + 0x3e800000;
      const uint32_t half = any_bits ? bits : (bits & 0x8fff) + 0x3400;
      if (type == Type::kFloat32) words.push_back(wide);
      if (type != Type::kFloat32) shorts.push_back(type == Type::kFloat16 ? half : wide >> 16);
    }
  }

  void* data() { return shorts.empty() ? static_cast<void*>(words.data()) : shorts.data(); }
  float* floats() { return static_cast<float*>(data()); }

  void print(const char* label) const {
    static const char* const kNames[] = {"float32", "float16", "bfloat16"};
    for (const uint32_t x : words) std::printf("%s float32 %u\n", label, x);
    for (const uint16_t x : shorts) std::printf("%s %s %u\n", label, kNames[int(type)], x);
  }
};

std::vector<int64_t> indices(int64_t count, int64_t size) {
  std::vector<int64_t> index(count);
  for (int64_t& i : index) i = generator() % 2 ? 1 : generator() % size;
  return index;
}

void take(const Kernels& kernels, Type type, int64_t count, int64_t width, bool any_bits) {
  Array grad(type, count * width, any_bits), out(type, 50 * width);
  const auto index = indices(count, 50);
  kernels.take_backward(
      {type, grad.data(), 0, width, index.data(), count, 0, 3, out.data(), 1, 50, width}, kThreads);
  out.print("take");
}

void cross_entropy(const Kernels& kernels, Type type, int64_t classes) {
  constexpr int64_t kRows = 40;
  Array logits(type, kRows * classes), out(type, kRows * classes);
  Array losses(Type::kFloat32, kRows), grads(Type::kFloat32, kRows);
  const auto target = indices(kRows, classes);
  const CrossEntropy problem{type,          logits.data(), kRows, classes, classes,
                             target.data(), nullptr,       0,     0};
  RowStats stats[kRows];
  kernels.cross_entropy_forward(problem, stats, losses.floats(), kThreads);
  kernels.cross_entropy_backward(problem, stats, grads.floats(), out.data(), kThreads);
  losses.print("cross_entropy");
  out.print("cross_entropy");
}

void norm(const Kernels& kernels, Type type) {
  Array values(type, 70001), out(Type::kFloat32, 1);
  const Span span{type, values.data(), 70001};
  double wide;
  kernels.norms(&span, 1, &wide, kThreads);
  const float narrow = wide;
  std::memcpy(out.data(), &narrow, sizeof narrow);
  out.print("norm");
}

void update(const Kernels& kernels, Storage storage, Type type) {
  constexpr int64_t kSize = 1003;
  const Type state = storage == Storage::kStochasticAll ? type : Type::kFloat32;
  Array weight(type, kSize), grad(type, kSize), mean(state, kSize), square(state, kSize);
  Array master(storage == Storage::kRemainder ? type : Type::kFloat32, kSize);
  for (auto& x : square.words) x &= 0x7fffffff;
  for (auto& x : square.shorts) x &= 0x7fff;
  float step = 0;
  const Slot slot{weight.data(),
                  grad.data(),
                  master.data(),
                  {mean.data(), square.data()},
                  &step,
                  kSize,
                  storage,
                  false,
                  7};
  kernels.adam({&slot, 1, 0.5f, 1}, {0.01, 0.9, 0.999, 1e-8, 0.1, true, false}, kThreads);
  kernels.sgd({&slot, 1, 0.5f, 2}, {0.01, 0.9, 0.1, true, false}, kThreads);
  for (const Array* array : {&weight, &master, &mean, &square}) array->print("update");
}

}  // namespace

int main() {
  int rank = 0;
  while (usable_kernels(rank + 1)) ++rank;
  const Kernels& portable = *usable_kernels(rank);
  for (const Type type : {Type::kFloat32, Type::kFloat16, Type::kBFloat16}) {
    for (const int64_t width : {1, 9, 77}) take(portable, type, 2000, width, false);
    take(portable, type, 60, 301, true);
    for (const int64_t classes : {3, 1031}) cross_entropy(portable, type, classes);
    norm(portable, type);
  }
  update(portable, Storage::kFloat32, Type::kFloat32);
  update(portable, Storage::kFloat16Master, Type::kFloat16);
  for (const Storage storage : {Storage::kBFloat16Master, Storage::kRemainder,
                                Storage::kStochasticWeight, Storage::kStochasticAll}) {
    update(portable, storage, Type::kBFloat16);
  }
}
