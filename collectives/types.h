// Names and sizes of element types and reductions.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ringmend/tensor.h"

namespace ringmend {

// The types that hosts reduce come first.
inline constexpr int kDTypeCount = static_cast<int>(DType::kComplex128) + 1;
inline constexpr int kGpuDTypeCount = static_cast<int>(DType::kFloat8E5M2) + 1;
inline constexpr int kReduceOpCount = static_cast<int>(ReduceOp::kBXor) + 1;
inline constexpr size_t kMaxElementSize = 16;

inline constexpr std::array<uint8_t, kGpuDTypeCount> kElementSizes = {1, 1, 1, 2, 2, 4,  4, 8, 8,
                                                                      2, 2, 4, 8, 8, 16, 1, 1};
constexpr size_t SizeOf(DType dtype) { return kElementSizes[static_cast<size_t>(dtype)]; }
constexpr bool IsFloat8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
}

// The type in which partial results are kept: float32 for the 16-bit floats, else `dtype` itself.
DType AccumulatorOf(DType dtype);

// Names such as "float32" and "bfloat16", or "sum" and "bxor".
absl::string_view NameOf(DType dtype);
absl::string_view NameOf(ReduceOp op);
absl::StatusOr<DType> ParseDType(absl::string_view name);  // Only those that hosts reduce.
absl::StatusOr<ReduceOp> ParseReduceOp(absl::string_view name);

// Rejects a combination that has no meaning, such as `min` of complex numbers, and names it.
absl::Status CheckDefined(ReduceOp op, DType dtype);

// Refuses an unknown type, a negative extent, and a size beyond the limits.
absl::Status CheckShape(const Shape& shape, DType dtype);

// These need a shape that CheckShape accepts.
inline size_t CountOf(const Shape& shape) {
  size_t count = 1;
  for (const int64_t extent : shape) count *= static_cast<size_t>(extent);
  return count;
}
inline size_t BytesOf(const Tensor& tensor) { return CountOf(tensor.shape) * SizeOf(tensor.dtype); }

// Returns text such as "float32[2,3]".
std::string Describe(const Tensor& tensor);

}  // namespace ringmend
