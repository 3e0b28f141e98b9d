// The views and element types that every call takes.
#pragma once

#include <complex>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <type_traits>
#include <vector>

#include "absl/container/inlined_vector.h"

namespace ringmend {

enum class DType : uint8_t {
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  // Only GPUs reduce these two.
  kFloat8E4M3,
  kFloat8E5M2,
};

enum class ReduceOp : uint8_t { kSum, kProd, kMin, kMax, kAvg, kBAnd, kBOr, kBXor };

enum class DeviceType : uint8_t { kHost, kCuda };

struct Device {
  DeviceType type = DeviceType::kHost;
  int index = 0;
};

using Shape = absl::InlinedVector<int64_t, 6>;

// The DType of a C++ element type. Floats of 8 and 16 bits have none: name their DType instead.
template <typename T>
constexpr DType DTypeOf() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) == 1) {
    return std::is_signed_v<T> ? DType::kInt8 : DType::kUInt8;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) == 2) {
    return std::is_signed_v<T> ? DType::kInt16 : DType::kUInt16;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) == 4) {
    return std::is_signed_v<T> ? DType::kInt32 : DType::kUInt32;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) == 8) {
    return std::is_signed_v<T> ? DType::kInt64 : DType::kUInt64;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::kFloat32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::kFloat64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::kComplex64;
  } else {
    static_assert(std::is_same_v<T, std::complex<double>>, "no DType for this element type");
    return DType::kComplex128;
  }
}

// GCC falsely warns that a Shape's unused inline capacity is uninitialised wherever a Tensor is
// moved.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

// A view of the caller's memory. It owns nothing: the memory must outlive the call, or its Work.
struct Tensor {
  Tensor() = default;
  Tensor(void* pointer, DType type, Shape extents)
      : data(pointer), dtype(type), shape(std::move(extents)) {}
  // A view that calls may read, and refuse to write.
  Tensor(const void* pointer, DType type, Shape extents)
      : Tensor(const_cast<void*>(pointer), type, std::move(extents)) {
    read_only = true;
  }

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  bool read_only = false;
  Shape shape;    // Empty for a scalar.
  Shape strides;  // In elements. Empty for a dense row-major tensor.
  Device device;
  void* stream = nullptr;  // The cudaStream_t on which a GPU call is ordered.
};

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic pop
#endif

// Contiguous numbers: an absl::Span, std::vector, std::array and the like.
template <typename R>
concept NumberRange = requires(R& range) {
  { *std::data(range) } -> std::convertible_to<std::complex<double>>;
  std::size(range);
};

// One tensor or several. Arguments convert to it, so callers seldom name it.
class TensorList {
 public:
  using Storage = absl::InlinedVector<Tensor, 1>;

  TensorList() = default;
  // NOLINTBEGIN(google-explicit-constructor,bugprone-forwarding-reference-overload)
  TensorList(Tensor tensor) { tensors_.push_back(std::move(tensor)); }
  TensorList(std::initializer_list<Tensor> tensors) : tensors_(tensors) {}
  TensorList(const std::vector<Tensor>& tensors) : tensors_(tensors.begin(), tensors.end()) {}
  template <NumberRange R>
  TensorList(R&& numbers) {
    tensors_.emplace_back(std::data(numbers),
                          DTypeOf<std::remove_cvref_t<decltype(*std::data(numbers))>>(),
                          Shape{static_cast<int64_t>(std::size(numbers))});
  }
  // NOLINTEND(google-explicit-constructor,bugprone-forwarding-reference-overload)

  Storage&& Release() && { return std::move(tensors_); }

 private:
  Storage tensors_;
};

}  // namespace ringmend
