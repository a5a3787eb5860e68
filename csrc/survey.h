// Reading many tensors' types, shapes and addresses in one call, without PyTorch's headers.
#pragma once

#include <nanobind/nanobind.h>

namespace halfwise {

// Adds the class `Surveyor` to the module.
void bind_surveyor(nanobind::module_& module);

}  // namespace halfwise
