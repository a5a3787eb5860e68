// Runs every portable kernel on fixed inputs and prints the results, one per line. Without Python
// for another architecture, this is how its build is compared with the one that pytest checks.
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/table.h"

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

void route(const Kernels& kernels, Type type, int64_t width) {
  constexpr int64_t kCount = 2000, kSlices = 30;
  Array table(type, kSlices * width), weights(Type::kFloat32, kCount), out(type, 50 * width);
  const auto index = indices(kCount, 50), sources = indices(kCount, kSlices);
  Take problem{type, table.data(), 0, width, index.data(), kCount, 0, -1, out.data(), 1, 50, width};
  problem.sources = sources.data(), problem.slices = kSlices, problem.weights = weights.floats();
  kernels.take_backward(problem, kThreads);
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
  kernels.cross_entropy_backward(problem, stats, grads.floats(), problem.type, out.data(),
                                 problem.classes, kThreads);
  losses.print("cross_entropy");
  out.print("cross_entropy");
}

void softmax(const Kernels& kernels, Type type, int64_t size, int64_t inner, bool log) {
  constexpr int64_t kOuter = 21;
  const int64_t count = kOuter * size * inner;
  Array input(type, count), grad(type, count), out(type, count);
  const Softmax problem{type, input.data(), kOuter, size, inner, 0.5f, log, false};
  kernels.softmax_forward(problem, out.data(), kThreads);
  out.print("layer");
  kernels.softmax_backward(problem, grad.data(), out.data(), kThreads);
  out.print("layer");
}

// The tensors of any norm.
struct Layer {
  Array input, grad, out, grad_input, weight, bias, grad_weight, grad_bias, mean, rstd;

  Layer(Type type, int64_t count, int64_t width, int64_t sets)
      : input(type, count),
        grad(type, count),
        out(type, count),
        grad_input(type, count),
        weight(Type::kFloat32, width),
        bias(Type::kFloat32, width),
        grad_weight(Type::kFloat32, width),
        grad_bias(Type::kFloat32, width),
        mean(Type::kFloat32, sets),
        rstd(Type::kFloat32, sets) {}

  Norm norm() { return {input.type, input.data(), weight.floats(), mean.floats(), rstd.floats()}; }
  NormGrads grads() { return {grad_input.data(), grad_weight.floats(), grad_bias.floats()}; }

  void print() const {
    for (const Array* array : {&out, &grad_input, &grad_weight, &grad_bias, &mean, &rstd})
      array->print("layer");
  }
};

void row_norm(const Kernels& kernels, Type type, int64_t rows, int64_t width, bool centred) {
  Layer layer(type, rows * width, width, rows);
  RowNorm norm{layer.norm(), rows, width};
  if (!centred) norm.mean = nullptr;
  kernels.row_norm_forward(norm, layer.bias.floats(), 1e-5, layer.out.data(), kThreads);
  kernels.row_norm_backward(norm, layer.grad.data(), layer.grads(), kThreads);
  layer.print();
}

void channel_norm(const Kernels& kernels, Type type, int64_t groups, bool channels_last) {
  constexpr int64_t kBatch = 3, kChannels = 18, kPlane = 149;
  Layer layer(type, kBatch * kChannels * kPlane, kChannels, groups ? kBatch * groups : kChannels);
  Array mean(Type::kFloat32, kChannels), variance(Type::kFloat32, kChannels);
  const Running running =
      groups % kChannels ? Running{} : Running{mean.floats(), variance.floats(), 0.1};
  const ChannelNorm norm{layer.norm(), kBatch, kChannels, kPlane, groups, channels_last, true};
  kernels.channel_norm_forward(norm, layer.bias.floats(), 1e-5, running, layer.out.data(),
                               kThreads);
  kernels.channel_norm_backward(norm, layer.grad.data(), layer.grads(), kThreads);
  layer.print();
  for (const Array* array : {&mean, &variance}) array->print("layer");
}

std::vector<uint8_t> coins(int64_t count) {
  std::vector<uint8_t> keep(count);
  for (uint8_t& x : keep) x = generator() % 2;
  return keep;
}

// Two heads of queries share one of keys and values.
void attention(const Kernels& kernels, Type type, bool causal) {
  constexpr int64_t kQueries = 53, kKeys = 101, kWidth = 11, kScores = 2 * kQueries * kKeys;
  constexpr int64_t kLong = 2 * kQueries * kWidth, kShared = kKeys * kWidth;
  Array query(type, kLong), grad(type, kLong), out(type, kLong), query_grad(type, kLong);
  Array key(type, kShared), value(type, kShared), mask(type, kScores);
  Array key_grad(type, kShared), value_grad(type, kShared);
  auto keep = coins(kScores);
  const auto rows = [](Array& array) { return Heads{array.data(), 0, kQueries * kWidth, kWidth}; };
  const auto scores = [=](void* data) {
    return Heads{causal ? nullptr : data, 0, kQueries * kKeys, kKeys};
  };
  const Attention problem{type,
                          rows(query),
                          rows(key),
                          rows(value),
                          scores(mask.data()),
                          scores(keep.data()),
                          1,
                          2,
                          1,
                          kQueries,
                          kKeys,
                          kWidth,
                          kWidth,
                          0.0625f,
                          1.25f,
                          causal};
  kernels.attention_forward(problem, rows(out), kThreads);
  kernels.attention_backward(problem, rows(grad),
                             {rows(query_grad), rows(key_grad), rows(value_grad)}, kThreads);
  for (const Array* array : {&out, &query_grad, &key_grad, &value_grad}) array->print("layer");
}

void lstm(const Kernels& kernels, Type type, bool reverse) {
  constexpr int64_t kHidden = 11, kBatch = 7, kFirst[] = {0, kBatch, 10}, kSize = 10 * kHidden;
  Array inputs(type, 4 * kSize), gates(type, 4 * kSize), gate_grads(type, 4 * kSize);
  Array out(type, kSize), old_states(type, kSize), grad(type, kSize);
  Array weight(type, 4 * kHidden * kHidden), bias(Type::kFloat32, 4 * kHidden);
  Array state(Type::kFloat32, kBatch * kHidden), cell(Type::kFloat32, kBatch * kHidden);
  Array old_cells(Type::kFloat32, kSize);
  const Lstm problem{type,
                     kFirst,
                     2,
                     kHidden,
                     reverse,
                     weight.data(),
                     gates.data(),
                     old_cells.floats(),
                     state.floats(),
                     cell.floats()};
  kernels.lstm_forward(problem, inputs.data(), bias.floats(), out.data(), old_states.data(),
                       kThreads);
  for (const Array* array : {&out, &gates, &state, &cell}) array->print("layer");
  kernels.lstm_backward(problem, grad.data(), gate_grads.data(), kThreads);
  for (const Array* array : {&gate_grads, &state, &cell}) array->print("layer");
}

void few_rows(const Kernels& kernels, Type type, bool by_columns) {
  constexpr int64_t kRows = 3, kDepth = 37, kColumns = 45;
  Array rows(Type::kFloat32, kRows * kDepth), weight(type, kDepth * kColumns);
  Array bias(type, kColumns), out(type, kRows * kColumns);
  kernels.few_rows({Type::kFloat32, rows.data(), kRows * kDepth},
                   {type, weight.data(), bias.data(), kDepth, kColumns, by_columns}, out.data(),
                   kThreads);
  out.print("few_rows");
}

void gelu(const Kernels& kernels, Type type, bool tanh_form) {
  constexpr int64_t kSize = 1003;
  Array input(type, kSize), grad(type, kSize), out(type, kSize);
  for (const void* given : {static_cast<void*>(nullptr), grad.data()}) {
    kernels.gelu({type, input.data(), kSize}, tanh_form, given, out.data(), kThreads);
    out.print("layer");
  }
}

void max_pool(const Kernels& kernels, Type type, bool any_bits) {
  constexpr int64_t kChannels = 11, kPixels = 2 * 9 * 8 * kChannels,
                    kWindows = 2 * 5 * 7 * kChannels;
  Array input(type, kPixels, any_bits), input_grad(type, kPixels);
  Array out(type, kWindows), grad(type, kWindows), choices(type, kWindows);
  const Pool pool{type, 2, kChannels, {9, 5, 3, 2, 1}, {8, 7, 2, 1, 0}};
  kernels.max_pool_forward(pool, input.data(), out.data(), choices.shorts.data(), kThreads);
  kernels.max_pool_backward(pool, grad.data(), choices.shorts.data(), input_grad.data(), kThreads);
  for (const Array* array : {&out, &choices, &input_grad}) array->print("max_pool");
}

void transpose(const Kernels& kernels, int64_t rows, int64_t columns) {
  Array input(Type::kFloat16, 2 * rows * columns), out(Type::kFloat16, 2 * rows * columns);
  kernels.transpose(input.data(), 2, rows, columns, out.data(), kThreads);
  out.print("transpose");
}

void eight_bit(const Kernels& kernels, Type type, bool is_float8) {
  constexpr int64_t kRows = 70, kColumns = 100, kPadded = 128;
  Array matrix(type, kRows * kColumns), out(type, kRows * kColumns);
  Array sums(Type::kFloat32, kRows * kColumns), bytes(Type::kFloat16, kPadded * kPadded / 2);
  Array rows(Type::kFloat32, kColumns), columns(Type::kFloat32, kColumns);
  Array left(Type::kFloat32, kColumns), right(Type::kFloat32, kColumns),
      mean(Type::kFloat32, kColumns);
  const DenseRows dense{type, matrix.data(), kRows, kColumns, kColumns};
  kernels.balance(rows.floats(), columns.floats(), rows.floats(), kColumns, left.floats(),
                  right.floats(), mean.floats());
  mean.print("norm");
  for (const auto quantise : {kernels.quantise_rows, kernels.quantise_columns}) {
    quantise(dense, {left.floats(), nullptr},
             {is_float8, static_cast<uint8_t*>(bytes.data()), rows.floats(), nullptr}, kThreads);
    for (const Array* array : {&bytes, &rows}) array->print("eight_bit");
  }
  kernels.rescale(sums.data(), false, kRows, kColumns, {rows.floats(), left.floats()},
                  {right.floats(), columns.floats()}, left.floats(), type, out.data(), kThreads);
  out.print("eight_bit");
  kernels.sum_squares(dense, rows.floats(), columns.floats(), left.floats(), kThreads);
  for (const Array* array : {&rows, &columns, &left}) array->print("norm");
}

void dropout(const Kernels& kernels, Type type) {
  constexpr int64_t kSize = 3001;
  Twister twister{0, 100, 1, 525, {}};
  for (uint64_t& word : twister.words) word = generator();
  Array input(type, kSize, true), out(type, kSize);
  std::vector<uint8_t> keep(kSize);
  // The second mask starts from the state that the first one leaves.
  for (const double chance : {0.9, 0.3}) {
    kernels.draw_mask(&twister, chance, keep.data(), kSize);
    kernels.apply_mask({type, input.data(), kSize}, keep.data(), 1 / chance, out.data(), kThreads);
    out.print("dropout");
  }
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
  const Type stored = storage >= Storage::kStochasticWeight ? type : Type::kFloat32;
  Array weight(stored, kSize), grad(stored, kSize), mean(state, kSize), square(state, kSize);
  Array copy(type, kSize);
  for (auto& x : square.words) x &= 0x7fffffff;
  for (auto& x : square.shorts) x &= 0x7fff;
  float step = 0;
  const Slot slot{weight.data(),
                  grad.data(),
                  copy.data(),
                  {mean.data(), square.data()},
                  &step,
                  kSize,
                  storage,
                  false,
                  7};
  kernels.adam({&slot, 1, 0.5f, 1}, {0.01, 0.9, 0.999, 1e-8, 0.1, true, false}, kThreads);
  kernels.sgd({&slot, 1, 0.5f, 2}, {0.01, 0.9, 0.1, true, false}, kThreads);
  for (const Array* array : {&weight, &copy, &mean, &square}) array->print("update");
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
  for (const Type type : {Type::kFloat16, Type::kBFloat16}) {
    for (const bool option : {false, true}) {
      for (const int64_t size : {3, 77}) {
        for (const int64_t inner : {1, 23}) softmax(portable, type, size, inner, option);
      }
      for (const int64_t width : {5, 77, 8201})
        row_norm(portable, type, width > 99 ? 2 : 37, width, option);
      for (const int64_t groups : {0, 3, 18}) channel_norm(portable, type, groups, option);
    }
  }
  update(portable, Storage::kFloat32, Type::kFloat32);
  update(portable, Storage::kWithFloat16Copy, Type::kFloat16);
  for (const Storage storage :
       {Storage::kWithBFloat16Copy, Storage::kStochasticWeight, Storage::kStochasticAll}) {
    update(portable, storage, Type::kBFloat16);
  }
  for (const Type type : {Type::kFloat32, Type::kFloat16, Type::kBFloat16}) {
    for (const int64_t width : {3, 55}) route(portable, type, width);
    dropout(portable, type);
    for (const bool is_float8 : {false, true}) eight_bit(portable, type, is_float8);
  }
  for (const Type type : {Type::kFloat16, Type::kBFloat16}) {
    for (const bool option : {false, true}) {
      for (const auto kernel : {attention, lstm, few_rows, gelu, max_pool})
        kernel(portable, type, option);
    }
  }
  for (const int64_t rows : {3, 21, 131}) {
    for (const int64_t columns : {5, 77}) transpose(portable, rows, columns);
  }
}
