// The Python bindings. They take addresses, which halfwise.kernels has checked against the shapes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <tuple>
#include <vector>

#include "kernels.h"
#include "survey.h"
#include "system.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace halfwise {
namespace {

using Address = uintptr_t;
using SpanRow = std::tuple<int, Address, int64_t>;
using ProblemRow =
    std::tuple<int, Address, int64_t, int64_t, int64_t, Address, Address, int64_t, double>;
using SoftmaxRow = std::tuple<int, Address, int64_t, int64_t, int64_t, float, bool, bool>;
using NormRow = std::tuple<int, Address, Address, Address, Address>;
using ChannelsRow = std::tuple<int64_t, int64_t, int64_t, int64_t, bool, bool>;
using HeadsRow = std::tuple<Address, int64_t, int64_t, int64_t>;
using AttentionRow =
    std::tuple<int, HeadsRow, HeadsRow, HeadsRow, HeadsRow, HeadsRow, int64_t, int64_t, int64_t,
               int64_t, int64_t, int64_t, int64_t, float, float, bool>;
using LstmRow =
    std::tuple<int, Address, int64_t, int64_t, bool, Address, Address, Address, Address, Address>;
using AxisRow = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t>;
using PoolRow = std::tuple<int, int64_t, int64_t, AxisRow, AxisRow>;
using SlotRow =
    std::tuple<Address, Address, Address, Address, Address, Address, int64_t, int, bool, uint64_t>;

std::atomic<int64_t> calls{0};

// Lives for the length of each kernel call.
struct Call {
  Call() { ++calls; }
  nb::gil_scoped_release release;
};

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

CrossEntropy to_problem(const ProblemRow& row) {
  const auto [type, logits, rows, classes, stride, target, weight, ignore_index, smoothing] = row;
  return {Type(type),          at(logits),        rows,         classes,  stride,
          at<int64_t>(target), at<float>(weight), ignore_index, smoothing};
}

Softmax to_softmax(const SoftmaxRow& row) {
  const auto [type, input, outer, size, inner, scale, log, float32_result] = row;
  return {Type(type), at(input), outer, size, inner, scale, log, float32_result};
}

Norm to_norm(const NormRow& row) {
  const auto [type, input, weight, mean, rstd] = row;
  return {Type(type), at(input), at<float>(weight), at<float>(mean), at<float>(rstd)};
}

ChannelNorm to_channel_norm(const NormRow& norm, const ChannelsRow& row) {
  const auto [batch, channels, plane, groups, channels_last, training] = row;
  return {to_norm(norm), batch, channels, plane, groups, channels_last, training};
}

Span to_span(const SpanRow& row) {
  const auto [type, data, size] = row;
  return {Type(type), at(data), size};
}

Heads to_heads(const HeadsRow& row) {
  const auto [data, batch_stride, head_stride, row_stride] = row;
  return {at(data), batch_stride, head_stride, row_stride};
}

Attention to_attention(const AttentionRow& row) {
  const auto make = [](int type, HeadsRow query, HeadsRow key, HeadsRow value, HeadsRow mask,
                       HeadsRow keep, auto... numbers) {
    return Attention{Type(type),     to_heads(query), to_heads(key), to_heads(value),
                     to_heads(mask), to_heads(keep),  numbers...};
  };
  return std::apply(make, row);
}

Lstm to_lstm(const LstmRow& row) {
  const auto [type, first, steps, hidden, reverse, weight, gates, old_cells, state, cell] = row;
  return {Type(type),       at<int64_t>(first), steps,     hidden,
          reverse,          at(weight),         at(gates), at<float>(old_cells),
          at<float>(state), at<float>(cell)};
}

Pool to_pool(const PoolRow& row) {
  const auto axis = [](auto... numbers) { return PoolAxis{numbers...}; };
  const auto [type, batch, channels, down, across] = row;
  return {Type(type), batch, channels, std::apply(axis, down), std::apply(axis, across)};
}

std::vector<Slot> to_slots(const std::vector<SlotRow>& rows) {
  std::vector<Slot> slots;
  slots.reserve(rows.size());
  for (const auto& [weight, grad, copy, first, second, step, size, storage, wide, stream] : rows) {
    slots.push_back({at(weight),
                     at(grad),
                     at(copy),
                     {at(first), at(second)},
                     at<float>(step),
                     size,
                     Storage(storage),
                     wide,
                     stream});
  }
  return slots;
}

void take_backward(const Kernels& kernels, int type, Address grad, int64_t outer_stride,
                   int64_t slice_stride, Address index, int64_t count, int mode, int64_t padding,
                   Address out, int64_t outer, int64_t size, int64_t inner, Address base,
                   float alpha, Address sources, int64_t slices, Address weights, int threads) {
  Call call;
  kernels.take_backward({Type(type), at(grad), outer_stride, slice_stride, at<int64_t>(index),
                         count, mode, padding, at(out), outer, size, inner, at(base), alpha,
                         at<int64_t>(sources), slices, at<float>(weights)},
                        threads);
}

void cross_entropy_forward(const Kernels& kernels, const ProblemRow& problem, Address stats,
                           Address losses, int threads) {
  Call call;
  kernels.cross_entropy_forward(to_problem(problem), at<RowStats>(stats), at<float>(losses),
                                threads);
}

void cross_entropy_backward(const Kernels& kernels, const ProblemRow& problem, Address stats,
                            Address grad_losses, Address out, int threads) {
  Call call;
  kernels.cross_entropy_backward(to_problem(problem), at<RowStats>(stats), at<float>(grad_losses),
                                 at(out), threads);
}

void softmax_forward(const Kernels& kernels, const SoftmaxRow& problem, Address out, int threads) {
  Call call;
  kernels.softmax_forward(to_softmax(problem), at(out), threads);
}

void softmax_backward(const Kernels& kernels, const SoftmaxRow& problem, Address grad, Address out,
                      int threads) {
  Call call;
  kernels.softmax_backward(to_softmax(problem), at(grad), at(out), threads);
}

void row_norm_forward(const Kernels& kernels, const NormRow& norm, int64_t rows, int64_t width,
                      Address bias, double eps, Address out, int threads) {
  Call call;
  kernels.row_norm_forward({to_norm(norm), rows, width}, at<float>(bias), eps, at(out), threads);
}

void row_norm_backward(const Kernels& kernels, const NormRow& norm, int64_t rows, int64_t width,
                       Address grad, Address grad_input, Address grad_weight, Address grad_bias,
                       int threads) {
  Call call;
  kernels.row_norm_backward({to_norm(norm), rows, width}, at(grad),
                            {at(grad_input), at<float>(grad_weight), at<float>(grad_bias)},
                            threads);
}

void channel_norm_forward(const Kernels& kernels, const NormRow& norm, const ChannelsRow& shape,
                          Address bias, double eps, Address running_mean, Address running_variance,
                          double momentum, Address out, int threads) {
  Call call;
  kernels.channel_norm_forward(to_channel_norm(norm, shape), at<float>(bias), eps,
                               {at<float>(running_mean), at<float>(running_variance), momentum},
                               at(out), threads);
}

void channel_norm_backward(const Kernels& kernels, const NormRow& norm, const ChannelsRow& shape,
                           Address grad, Address grad_input, Address grad_weight, Address grad_bias,
                           int threads) {
  Call call;
  kernels.channel_norm_backward(to_channel_norm(norm, shape), at(grad),
                                {at(grad_input), at<float>(grad_weight), at<float>(grad_bias)},
                                threads);
}

void attention_forward(const Kernels& kernels, const AttentionRow& problem, const HeadsRow& out,
                       int threads) {
  Call call;
  kernels.attention_forward(to_attention(problem), to_heads(out), threads);
}

void attention_backward(const Kernels& kernels, const AttentionRow& problem, const HeadsRow& grad,
                        const HeadsRow& query_grad, const HeadsRow& key_grad,
                        const HeadsRow& value_grad, int threads) {
  Call call;
  kernels.attention_backward(to_attention(problem), to_heads(grad),
                             {to_heads(query_grad), to_heads(key_grad), to_heads(value_grad)},
                             threads);
}

void lstm_forward(const Kernels& kernels, const LstmRow& lstm, Address inputs, Address bias,
                  Address out, Address old_states, int threads) {
  Call call;
  kernels.lstm_forward(to_lstm(lstm), at(inputs), at<float>(bias), at(out), at(old_states),
                       threads);
}

void lstm_backward(const Kernels& kernels, const LstmRow& lstm, Address grad, Address gate_grads,
                   int threads) {
  Call call;
  kernels.lstm_backward(to_lstm(lstm), at(grad), at(gate_grads), threads);
}

void max_pool_forward(const Kernels& kernels, const PoolRow& pool, Address input, Address out,
                      Address choices, int threads) {
  Call call;
  kernels.max_pool_forward(to_pool(pool), at(input), at(out), at<uint16_t>(choices), threads);
}

void max_pool_backward(const Kernels& kernels, const PoolRow& pool, Address grad, Address choices,
                       Address out, int threads) {
  Call call;
  kernels.max_pool_backward(to_pool(pool), at(grad), at<uint16_t>(choices), at(out), threads);
}

void transpose(const Kernels& kernels, Address input, int64_t batch, int64_t rows, int64_t columns,
               Address out, int threads) {
  Call call;
  kernels.transpose(at(input), batch, rows, columns, at(out), threads);
}

void gelu(const Kernels& kernels, const SpanRow& input, bool tanh_form, Address grad, Address out,
          int threads) {
  Call call;
  kernels.gelu(to_span(input), tanh_form, at(grad), at(out), threads);
}

void draw_mask(const Kernels& kernels, Address twister, double chance, Address out, int64_t count) {
  Call call;
  kernels.draw_mask(*at<Twister>(twister), chance, at<uint8_t>(out), count);
}

void apply_mask(const Kernels& kernels, const SpanRow& input, Address keep, float scale,
                Address out, int threads) {
  Call call;
  kernels.apply_mask(to_span(input), at<uint8_t>(keep), scale, at(out), threads);
}

std::vector<double> norms(const Kernels& kernels, const std::vector<SpanRow>& rows, int threads) {
  Call call;
  std::vector<Span> spans;
  spans.reserve(rows.size());
  for (const SpanRow& row : rows) spans.push_back(to_span(row));
  std::vector<double> out(rows.size());
  kernels.norms(spans.data(), spans.size(), out.data(), threads);
  return out;
}

void adam(const Kernels& kernels, const std::vector<SlotRow>& rows, double lr, double beta1,
          double beta2, double eps, double weight_decay, bool decoupled, bool maximize, float clip,
          int64_t seed, int threads) {
  Call call;
  const std::vector<Slot> slots = to_slots(rows);
  kernels.adam({slots.data(), int64_t(slots.size()), clip, uint64_t(seed)},
               {lr, beta1, beta2, eps, weight_decay, decoupled, maximize}, threads);
}

void sgd(const Kernels& kernels, const std::vector<SlotRow>& rows, double lr, double momentum,
         double weight_decay, bool nesterov, bool maximize, float clip, int64_t seed, int threads) {
  Call call;
  const std::vector<Slot> slots = to_slots(rows);
  kernels.sgd({slots.data(), int64_t(slots.size()), clip, uint64_t(seed)},
              {lr, momentum, weight_decay, nesterov, maximize}, threads);
}

std::vector<Kernels> all_usable_kernels() {
  std::vector<Kernels> tables;
  while (const Kernels* table = usable_kernels(tables.size())) tables.push_back(*table);
  return tables;
}

}  // namespace
}  // namespace halfwise

NB_MODULE(_native, m) {
  using namespace halfwise;
  // Python need not free module globals at exit, and nanobind would report those as leaks.
  nb::set_leak_warnings(false);
  nb::class_<Kernels>(m, "Kernels")
      .def_ro("name", &Kernels::name)
      .def("take_backward", take_backward, "type"_a, "grad"_a, "outer_stride"_a, "slice_stride"_a,
           "index"_a, "count"_a, "mode"_a, "padding"_a, "out"_a, "outer"_a, "size"_a, "inner"_a,
           "base"_a, "alpha"_a, "sources"_a, "slices"_a, "weights"_a, "threads"_a)
      .def("cross_entropy_forward", cross_entropy_forward)
      .def("cross_entropy_backward", cross_entropy_backward)
      .def("softmax_forward", softmax_forward)
      .def("softmax_backward", softmax_backward)
      .def("row_norm_forward", row_norm_forward)
      .def("row_norm_backward", row_norm_backward)
      .def("channel_norm_forward", channel_norm_forward)
      .def("channel_norm_backward", channel_norm_backward)
      .def("attention_forward", attention_forward)
      .def("attention_backward", attention_backward)
      .def("lstm_forward", lstm_forward)
      .def("lstm_backward", lstm_backward)
      .def("max_pool_forward", max_pool_forward)
      .def("max_pool_backward", max_pool_backward)
      .def("transpose", transpose)
      .def("gelu", gelu)
      .def("draw_mask", draw_mask)
      .def("apply_mask", apply_mask)
      .def("norms", norms)
      .def("adam", adam)
      .def("sgd", sgd);
  bind_surveyor(m);
  m.def("usable_kernels", all_usable_kernels);
  m.def("calls", [] { return calls.load(); });
  m.attr("twister_bytes") = sizeof(Twister);
  m.def("has_threads", has_threads);
  m.def("advise_huge_pages",
        [](Address start, size_t bytes) { advise_huge_pages(at(start), bytes); });
}
