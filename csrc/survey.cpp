#include "survey.h"

#include <cstdint>
#include <vector>

namespace nb = nanobind;

namespace halfwise {
namespace {

// The layouts that DLPack 1.x gives a tensor, and the table of functions that PyTorch exports.
struct View {
  char* data;
  int32_t device_type, device_index, ndim;
  uint32_t type;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  void* earlier;
  void* unused[3];
  int (*view_of)(void* tensor, View* view);
};

class Surveyor {
 public:
  Surveyor(nb::handle capsule, nb::object tensor, nb::object parameter)
      : tensor_(tensor), parameter_(parameter), is_negated_(tensor.attr("is_neg")) {
    exchange_ = static_cast<Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!exchange_) throw nb::python_error();
    if (exchange_->major != 1 || !exchange_->view_of) throw nb::value_error("unknown DLPack");
  }

  // Returns bytes that are equal for tensors of equal device, type, shape and strides, and their
  // addresses. Both are None unless each is None, or a plain tensor with elements in memory.
  // Asking whether a tensor is a negated view is most of the cost, so only the first `views` are.
  nb::tuple survey(nb::handle tensors, int64_t views) const {
    std::vector<int64_t> form;
    form.reserve(64);
    nb::list addresses;
    for (nb::handle tensor : tensors) {
      View view{};
      if (tensor.is_none()) {
        form.push_back(-1);
      } else if (read(tensor, view) && (views-- <= 0 || !is_negated_(tensor).is(nb::bool_(true)))) {
        form.push_back(int64_t(view.ndim) << 32 | view.type);
        form.push_back(int64_t(view.device_type) << 32 | uint32_t(view.device_index));
        form.insert(form.end(), view.shape, view.shape + view.ndim);
        form.insert(form.end(), view.strides, view.strides + view.ndim);
      } else {
        return nb::make_tuple(nb::none(), nb::none());
      }
      addresses.append(reinterpret_cast<uintptr_t>(view.data) + view.byte_offset);
    }
    return nb::make_tuple(nb::bytes(form.data(), form.size() * sizeof(int64_t)), addresses);
  }

 private:
  bool read(nb::handle tensor, View& view) const {
    if (!tensor.type().is(tensor_) && !tensor.type().is(parameter_)) return false;
    if (exchange_->view_of(tensor.ptr(), &view) != 0) {
      PyErr_Clear();  // It is sparse, nested, or a wrapper with no storage.
      return false;
    }
    return view.data && (view.strides || !view.ndim);
  }

  nb::object tensor_, parameter_, is_negated_;
  const Exchange* exchange_;
};

}  // namespace

void bind_surveyor(nb::module_& module) {
  nb::class_<Surveyor>(module, "Surveyor")
      .def(nb::init<nb::handle, nb::object, nb::object>())
      .def("survey", &Surveyor::survey, nb::arg("tensors"), nb::arg("views") = INT64_MAX);
}

}  // namespace halfwise
