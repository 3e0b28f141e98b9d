#include "client/python/arrays.h"

#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/dlpack_types.h"
#include "collectives/layout.h"
#include "collectives/types.h"

namespace ringmend::python {
namespace {

namespace nb = nanobind;
using Array = nb::ndarray<nb::ro>;

std::optional<Device> DeviceOf(const Array& array) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return Device{};
    case nb::device::cuda::value:
      return Device{DeviceType::kCuda, array.device_id()};
    default:
      return std::nullopt;
  }
}

// An invalid array if `object` offers neither DLPack nor the buffer protocol.
Array Import(nb::handle object, bool& read_only) {
  nb::ndarray<> writable;
  read_only = !nb::try_cast(object, writable, /*convert=*/false);
  if (!read_only) return Array(writable);
  Array readable;
  nb::try_cast(object, readable, /*convert=*/false);
  return readable;
}

// The object's `dtype` attribute as text, or an empty string.
std::string DTypeText(nb::handle object) {
  return nb::str(nb::getattr(object, "dtype", nb::str(""))).c_str();
}

// The stream on which the owner of a CUDA array works. If the array names no stream, DLPack
// guarantees that it is ready on the default stream.
void* StreamOf(nb::handle object) {
  nb::object stream;
  if (nb::hasattr(object, "__cuda_stream__")) {
    stream = object.attr("__cuda_stream__")()[1];
  } else if (nb::hasattr(object, "record_stream")) {  // torch has neither of the two protocols.
    const nb::object current = nb::module_::import_("torch.cuda").attr("current_stream");
    stream = current(object.attr("device")).attr("cuda_stream");
  } else {
    stream = nb::getattr(object, "__cuda_array_interface__", nb::dict()).attr("get")("stream");
  }
  // Zero and one both stand for the default stream.
  const uintptr_t handle = stream.is_none() ? 0 : nb::cast<uintptr_t>(stream);
  return handle == 1 ? nullptr : reinterpret_cast<void*>(handle);
}

}  // namespace

void Arrays::ThrowTypeError(Label label, const std::string& problem) {
  const std::string index = label.index < 0 ? "" : absl::StrCat("[", label.index, "]");
  throw nb::type_error(absl::StrCat(label.name, index, " ", problem).c_str());
}

Tensor Arrays::BorrowOne(nb::handle object, Label label) {
  Tensor tensor;
  Array array = Import(object, tensor.read_only);
  std::optional<DType> dtype;
  if (array.is_valid()) {
    dtype = FromDLPack(array.dtype().code, array.dtype().bits, array.dtype().lanes);
  } else if (DTypeText(object) == "bfloat16") {
    // NumPy exports only its own types, and its bfloat16 comes from ml_dtypes.
    array = Import(object.attr("view")("uint16"), tensor.read_only);
    dtype = DType::kBFloat16;
  }
  if (!array.is_valid()) {
    const std::string elements = DTypeText(object);
    ThrowTypeError(label,
                   elements.empty()
                       ? absl::StrCat("must be an array, not ", nb::inst_name(object).c_str())
                       : absl::StrCat("has an unsupported type or layout: ", elements));
  }
  if (!dtype || (IsFloat8(*dtype) && array.device_type() != nb::device::cuda::value)) {
    ThrowTypeError(label, absl::StrCat("has an unsupported type of ", int{array.dtype().bits},
                                       "-bit elements"));
  }
  const std::optional<Device> device = DeviceOf(array);
  if (!device) ThrowTypeError(label, "is neither in host memory nor on a CUDA device");
  if (array.data() == nullptr && array.size() != 0)
    ThrowTypeError(label, "has no memory of its own");
  // torch conjugates and negates lazily, with flags that DLPack drops.
  if (!PyCapsule_CheckExact(object.ptr()) && nb::hasattr(object, "is_neg") &&
      (nb::cast<bool>(object.attr("is_neg")()) || nb::cast<bool>(object.attr("is_conj")()))) {
    ThrowTypeError(label, "is a conjugate or negative view: call resolve_conj().resolve_neg()");
  }

  tensor.data = const_cast<void*>(array.data());
  tensor.dtype = *dtype;
  tensor.device = *device;
  if (device->type == DeviceType::kCuda) tensor.stream = StreamOf(object);
  tensor.shape.assign(array.shape_ptr(), array.shape_ptr() + array.ndim());
  tensor.strides.assign(array.stride_ptr(), array.stride_ptr() + array.ndim());
  if (IsDense(tensor)) tensor.strides.clear();
  held_.push_back(std::move(array));
  return tensor;
}

TensorList::Storage Arrays::Borrow(nb::handle argument, const char* name) {
  TensorList::Storage tensors;
  if (nb::isinstance<nb::list>(argument) || nb::isinstance<nb::tuple>(argument)) {
    for (nb::handle item : argument) {
      tensors.push_back(BorrowOne(item, {name, static_cast<int>(tensors.size())}));
    }
  } else {
    tensors.push_back(BorrowOne(argument, {name, -1}));
  }
  return tensors;
}

nb::ndarray<nb::numpy, uint8_t> BytesAsArray(Buffer buffer) {
  const size_t size = BytesOf(buffer.tensor());
  void* data = buffer.data();
  const nb::capsule owner(new Buffer(std::move(buffer)),
                          [](void* held) noexcept { delete static_cast<Buffer*>(held); });
  return {data, {size}, owner};
}

}  // namespace ringmend::python
