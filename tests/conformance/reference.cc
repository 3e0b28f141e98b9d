#include "tests/conformance/reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <complex>
#include <cstring>

#include "collectives/types.h"

namespace ringmend::test {
namespace {

using Complex = std::complex<double>;

bool IsFloat(DType dtype) { return dtype >= DType::kFloat16; }
bool IsComplex(DType dtype) { return dtype >= DType::kComplex64; }
bool IsSigned(DType dtype) { return NameOf(dtype).front() == 'i'; }

uint64_t Noise(const Recipe& recipe, int rank, int64_t index) {
  uint64_t bits = (static_cast<uint64_t>(recipe.salt) << 32) + (rank << 16) + index + 1;
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 29)) * 0x9e3779b97f4a7c15;
  return bits ^ (bits >> 32);
}

// Extended to 64 bits as its type would be.
uint64_t IntegerInput(const Recipe& recipe, int rank, int64_t index) {
  uint64_t noise = Noise(recipe, rank, index);
  // Some elements are mostly true and some mostly false, so that `all` and `any` both vary.
  if (recipe.dtype == DType::kBool) return (noise % 8 == 0) == (index % 2 == 0) ? 1 : 0;
  // Otherwise most products of small integers would wrap to zero.
  if (recipe.op == ReduceOp::kProd) noise |= 1;
  const size_t spare = 64 - 8 * SizeOf(recipe.dtype);
  return IsSigned(recipe.dtype) ? static_cast<int64_t>(noise) >> spare : (noise << spare) >> spare;
}

uint64_t Apply(const Recipe& recipe, uint64_t a, uint64_t b) {
  const bool less =
      IsSigned(recipe.dtype) ? static_cast<int64_t>(a) < static_cast<int64_t>(b) : a < b;
  switch (recipe.op) {
    case ReduceOp::kProd:
      return a * b;
    case ReduceOp::kMin:
      return less ? a : b;
    case ReduceOp::kMax:
      return less ? b : a;
    case ReduceOp::kBAnd:
      return a & b;
    case ReduceOp::kBOr:
      return a | b;
    case ReduceOp::kBXor:
      return a ^ b;
    default:
      return recipe.dtype == DType::kBool ? a | b : a + b;
  }
}

Complex FloatInput(const Recipe& recipe, int rank, int64_t index) {
  const auto draw = [&](uint64_t noise) {
    constexpr std::array kFactors = {-3.0, -1.75, -0.5, 1.0, 1.25, 2.0, 3.0};
    constexpr std::array kWholeFactors = {-3.0, -1.0, 1.0, 2.0};
    if (recipe.op == ReduceOp::kProd) {
      return IsComplex(recipe.dtype) ? kWholeFactors[noise % kWholeFactors.size()]
                                     : kFactors[noise % kFactors.size()];
    }
    const int largest = recipe.dtype == DType::kBFloat16 ? 255 : 2047;
    return static_cast<double>(noise % (2 * largest + 1)) - largest;
  };
  const uint64_t noise = Noise(recipe, rank, index);
  return {draw(noise), IsComplex(recipe.dtype) ? draw(noise >> 32) : 0};
}

Complex Apply(const Recipe& recipe, Complex a, Complex b) {
  if (recipe.op == ReduceOp::kMin) return std::min(a.real(), b.real());
  if (recipe.op == ReduceOp::kMax) return std::max(a.real(), b.real());
  return recipe.op == ReduceOp::kProd ? a * b : a + b;
}

// Rounds to that many significant bits, with ties to even.
float Rounded(double value, int bits) {
  int exponent = 0;
  const double fraction = std::frexp(static_cast<float>(value), &exponent);
  return static_cast<float>(
      std::ldexp(std::nearbyint(std::ldexp(fraction, bits)), exponent - bits));
}

// No value here is too large or too small for a normal float16.
uint16_t Float16Bits(double value) {
  const auto bits = std::bit_cast<uint32_t>(Rounded(value, 11));
  if (value == 0) return bits >> 16;
  return ((bits >> 16) & 0x8000) | (((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10));
}

template <typename T>
void Append(Pattern& pattern, T value, size_t bytes = sizeof(T)) {
  pattern.append(reinterpret_cast<const char*>(&value), bytes);
}

void AppendFloat(Pattern& pattern, DType dtype, Complex value) {
  if (dtype == DType::kFloat16) {
    Append(pattern, Float16Bits(value.real()));
  } else if (dtype == DType::kBFloat16) {
    Append<uint16_t>(pattern, std::bit_cast<uint32_t>(Rounded(value.real(), 8)) >> 16);
  } else if (dtype == DType::kFloat32 || dtype == DType::kComplex64) {
    Append(pattern, std::complex<float>(value), SizeOf(dtype));
  } else {
    Append(pattern, value, SizeOf(dtype));
  }
}

template <typename T>
bool Equal(const char* a, const char* b) {
  T first;
  T second;
  std::memcpy(&first, a, sizeof(T));
  std::memcpy(&second, b, sizeof(T));
  return first == second;
}

}  // namespace

Pattern InputOf(const Recipe& recipe, int rank) { return ReductionOf(recipe, Members({rank})); }

Pattern ReductionOf(const Recipe& recipe, const Members& members) {
  const auto fold = [&](auto input, int64_t index) {
    auto result = input(recipe, members[0], index);
    for (size_t i = 1; i < members.size(); ++i) {
      result = Apply(recipe, result, input(recipe, members[i], index));
    }
    return result;
  };
  const double divisor = recipe.op == ReduceOp::kAvg ? static_cast<double>(members.size()) : 1;
  Pattern pattern;
  for (int64_t index = 0; index < kPeriod; ++index) {
    if (IsFloat(recipe.dtype)) {
      AppendFloat(pattern, recipe.dtype, fold(FloatInput, index) / divisor);
    } else {
      Append(pattern, fold(IntegerInput, index), SizeOf(recipe.dtype));
    }
  }
  return pattern;
}

std::vector<DType> AllDTypes() {
  std::vector<DType> all(kDTypeCount);
  for (int i = 0; i < kDTypeCount; ++i) all[i] = static_cast<DType>(i);
  return all;
}

std::vector<ReduceOp> AllOps() {
  std::vector<ReduceOp> all(kReduceOpCount);
  for (int i = 0; i < kReduceOpCount; ++i) all[i] = static_cast<ReduceOp>(i);
  return all;
}

bool HasMeaning(ReduceOp op, DType dtype) {
  if (op == ReduceOp::kSum || op == ReduceOp::kProd) return true;
  if (op == ReduceOp::kMin || op == ReduceOp::kMax) return !IsComplex(dtype);
  return (op == ReduceOp::kAvg) == IsFloat(dtype);
}

bool SameElement(DType dtype, const char* a, const char* b) {
  if (dtype == DType::kComplex64) return Equal<std::complex<float>>(a, b);
  if (dtype == DType::kComplex128) return Equal<Complex>(a, b);
  return std::memcmp(a, b, SizeOf(dtype)) == 0;
}

}  // namespace ringmend::test
