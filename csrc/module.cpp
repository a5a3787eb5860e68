// The Python bindings. They take addresses, which halfwise.kernels has checked against the shapes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <tuple>
#include <vector>

#include "arguments.h"
#include "kernels/table.h"
#include "survey.h"
#include "system.h"

namespace halfwise {
namespace {

std::atomic<int64_t> calls{0};

template <class>
using Argument = nb::handle;

// Returns a method that takes one Python argument for each of the kernel's parameters.
template <class... Parameters>
auto method(void (*Kernels::*kernel)(Parameters...)) {
  return [kernel](const Kernels& kernels, Argument<Parameters>... given) {
    Lists lists;
    const std::tuple arguments{read<std::decay_t<Parameters>>(given, lists)...};
    ++calls;
    nb::gil_scoped_release release;
    std::apply(kernels.*kernel, arguments);
  };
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
  auto table = nb::class_<Kernels>(m, "Kernels").def_ro("name", &Kernels::name);
#define HALFWISE_BIND(kernel) table.def(#kernel, method(&Kernels::kernel));
  HALFWISE_EACH_KERNEL(HALFWISE_BIND)
  bind_surveyor(m);
  m.def("usable_kernels", all_usable_kernels);
  m.def("calls", [] { return calls.load(); });
  m.attr("twister_bytes") = sizeof(Twister);
  m.def("has_threads", has_threads);
  m.def("advise_huge_pages", [](uintptr_t start, size_t bytes) {
    advise_huge_pages(reinterpret_cast<void*>(start), bytes);
  });
}
