// What a simulated CUDA device cannot do from Python.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

const c10::Device gpu(c10::DeviceType::CUDA, 0);

// One device with one stream, whose work is done as soon as it is given.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device getDevice() const override { return gpu; }
  c10::Device exchangeDevice(c10::Device) const override { return gpu; }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, gpu);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

// What PyTorch asks about CUDA before it chooses a kernel or starts a backward pass.
struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  long versionCuDNN() const override { return 91900; }
  long versionRuntimeCuDNN() const override { return 91900; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

}  // namespace

extern "C" void install() {
  c10::impl::DeviceGuardImplRegistrar(c10::DeviceType::CUDA, new Guard);
  // PyTorch makes its hooks once and has no way to swap them, so ours are built in their place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

// Changes the device that a tensor claims to be on. Its memory stays where it is.
extern "C" void relabel(c10::TensorImpl* tensor, bool as_gpu) {
  const c10::Device device = as_gpu ? gpu : c10::Device(c10::DeviceType::CPU);
  const bool was_allowed = tensor->allow_tensor_metadata_change();
  c10::Storage storage = tensor->storage();
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  tensor->set_allow_tensor_metadata_change(true);
  tensor->set_storage_keep_dtype(storage);
  tensor->set_allow_tensor_metadata_change(was_allowed);
  tensor->_change_backend_component_keys(device);
}
