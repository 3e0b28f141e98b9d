#include "collectives/types.h"

#include <algorithm>
#include <array>
#include <span>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace ringmend {
namespace {

constexpr std::array<absl::string_view, kGpuDTypeCount> kDTypeNames = {
    "bool",    "int8",      "uint8",      "int16",         "uint16",     "int32",
    "uint32",  "int64",     "uint64",     "float16",       "bfloat16",   "float32",
    "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"};
constexpr std::array<absl::string_view, kReduceOpCount> kOpNames = {"sum", "prod", "min", "max",
                                                                    "avg", "band", "bor", "bxor"};
constexpr size_t kMaxDimensions = 64;
constexpr uint64_t kMaxBytes = uint64_t{1} << 46;

template <typename Enum>
absl::StatusOr<Enum> Parse(absl::string_view what, std::span<const absl::string_view> names,
                           absl::string_view name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  return absl::InvalidArgumentError(absl::StrCat("unknown ", what, " \"", absl::CEscape(name),
                                                 "\"; use one of ", absl::StrJoin(names, ", ")));
}

bool IsDefined(ReduceOp op, DType dtype) {
  const bool integral = dtype <= DType::kUInt64;
  switch (op) {
    case ReduceOp::kSum:
    case ReduceOp::kProd:
      return true;
    case ReduceOp::kMin:
    case ReduceOp::kMax:
      return dtype != DType::kComplex64 && dtype != DType::kComplex128;
    case ReduceOp::kAvg:
      return !integral;
    default:
      return integral;
  }
}

}  // namespace

DType AccumulatorOf(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? DType::kFloat32 : dtype;
}

absl::string_view NameOf(DType dtype) { return kDTypeNames[static_cast<size_t>(dtype)]; }
absl::string_view NameOf(ReduceOp op) { return kOpNames[static_cast<size_t>(op)]; }

absl::StatusOr<DType> ParseDType(absl::string_view name) {
  return Parse<DType>("dtype", std::span(kDTypeNames).first(kDTypeCount), name);
}

absl::StatusOr<ReduceOp> ParseReduceOp(absl::string_view name) {
  return Parse<ReduceOp>("op", kOpNames, name);
}

absl::Status CheckDefined(ReduceOp op, DType dtype) {
  if (static_cast<int>(op) >= kReduceOpCount) return absl::InvalidArgumentError("unknown op");
  if (IsDefined(op, dtype)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("op ", NameOf(op), " is not defined for ", NameOf(dtype)));
}

absl::Status CheckShape(const Shape& shape, DType dtype) {
  if (static_cast<int>(dtype) >= kGpuDTypeCount) return absl::InvalidArgumentError("unknown dtype");
  if (shape.size() > kMaxDimensions) {
    return absl::InvalidArgumentError(
        absl::StrCat(shape.size(), " dimensions are more than the limit of ", kMaxDimensions));
  }
  uint64_t bytes = SizeOf(dtype);
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes) ||
        bytes > kMaxBytes) {
      return absl::InvalidArgumentError(
          absl::StrCat("shape [", absl::StrJoin(shape, ","), "] ",
                       extent < 0 ? "has a negative extent" : "is over the limit of 64 TiB"));
    }
  }
  return absl::OkStatus();
}

std::string Describe(const Tensor& tensor) {
  return absl::StrCat(tensor.device.type == DeviceType::kCuda ? "cuda " : "", NameOf(tensor.dtype),
                      "[", absl::StrJoin(tensor.shape, ","), "]");
}

}  // namespace ringmend
