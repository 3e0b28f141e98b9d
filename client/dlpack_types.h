// DLPack's numbers for the element types.
#pragma once

#include <cstdint>
#include <optional>

#include "ringmend/tensor.h"

namespace ringmend {

struct DLPackType {
  enum Code : uint8_t {
    kInt = 0,
    kUInt = 1,
    kFloat = 2,
    kBFloat = 4,
    kComplex = 5,
    kBool = 6,
    kFloat8E4M3 = 10,
    kFloat8E5M2 = 12,
  };

  Code code;
  uint8_t bits;
  DType dtype;
};

inline constexpr DLPackType kDLPackTypes[] = {
    {DLPackType::kFloat, 32, DType::kFloat32},
    {DLPackType::kBFloat, 16, DType::kBFloat16},
    {DLPackType::kFloat, 16, DType::kFloat16},
    {DLPackType::kFloat, 64, DType::kFloat64},
    {DLPackType::kInt, 64, DType::kInt64},
    {DLPackType::kInt, 32, DType::kInt32},
    {DLPackType::kInt, 16, DType::kInt16},
    {DLPackType::kInt, 8, DType::kInt8},
    {DLPackType::kUInt, 64, DType::kUInt64},
    {DLPackType::kUInt, 32, DType::kUInt32},
    {DLPackType::kUInt, 16, DType::kUInt16},
    {DLPackType::kUInt, 8, DType::kUInt8},
    {DLPackType::kBool, 8, DType::kBool},
    {DLPackType::kComplex, 64, DType::kComplex64},
    {DLPackType::kComplex, 128, DType::kComplex128},
    {DLPackType::kFloat8E4M3, 8, DType::kFloat8E4M3},
    {DLPackType::kFloat8E5M2, 8, DType::kFloat8E5M2},
};

constexpr std::optional<DType> FromDLPack(uint8_t code, uint8_t bits, uint16_t lanes) {
  for (const DLPackType& type : kDLPackTypes) {
    if (type.code == code && type.bits == bits && lanes == 1) return type.dtype;
  }
  return std::nullopt;
}

}  // namespace ringmend
