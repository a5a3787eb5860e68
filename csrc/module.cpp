#include <nanobind/nanobind.h>

NB_MODULE(_native, m) {
  m.def("usable_kernels", [] { return nanobind::list(); });
  m.def("calls", [] { return 0; });
  m.def("advise_huge_pages", [](uintptr_t, size_t) {});
}
