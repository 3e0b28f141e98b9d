#include "cli/bench/pattern.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "collectives/kernels.h"
#include "collectives/types.h"

namespace ringmend {
namespace {

// A prime, so that a chunk which lands in the wrong place is out of phase.
constexpr size_t kPeriod = 1021;

int64_t ValueAt(size_t position, int rank, int ranks, DType dtype, ReduceOp op) {
  uint64_t mixed = (position % kPeriod + 1 + kPeriod * rank) * 0x9e3779b97f4a7c15;
  mixed = (mixed ^ (mixed >> 29)) * 0xbf58476d1ce4e5b9;
  const auto value = static_cast<int64_t>(mixed >> (dtype == DType::kBool ? 63 : 60));
  // Only one rank's factor differs from 1, so that a product over many ranks cannot overflow.
  const bool neutral =
      op == ReduceOp::kProd && static_cast<int>(position % kPeriod) % ranks != rank;
  return neutral ? 1 : value;
}

int64_t Apply(ReduceOp op, int64_t a, int64_t b) {
  switch (op) {
    case ReduceOp::kProd:
      return a * b;
    case ReduceOp::kMin:
      return std::min(a, b);
    case ReduceOp::kMax:
      return std::max(a, b);
    case ReduceOp::kBAnd:
      return a & b;
    case ReduceOp::kBOr:
      return a | b;
    case ReduceOp::kBXor:
      return a ^ b;
    default:
      return a + b;
  }
}

// Writes value / divisor into a zeroed element. A complex element keeps its zero imaginary part.
void Encode(int64_t value, int divisor, DType dtype, std::byte* element) {
  const double wide = static_cast<double>(value) / divisor;
  const auto single = static_cast<float>(wide);
  switch (dtype) {
    case DType::kBool:
      *element = std::byte{value != 0};
      break;
    case DType::kFloat16:
    case DType::kBFloat16:
      Narrow(dtype, &single, element, 1);
      break;
    case DType::kFloat32:
    case DType::kComplex64:
      std::memcpy(element, &single, sizeof single);
      break;
    case DType::kFloat64:
    case DType::kComplex128:
      std::memcpy(element, &wide, sizeof wide);
      break;
    default:
      std::memcpy(element, &value, SizeOf(dtype));  // The low bytes come first.
  }
}

}  // namespace

Pattern::Pattern(int first, int count, int ranks, DType dtype, ReduceOp op)
    : element_size_(SizeOf(dtype)), periods_(2 * kPeriod * element_size_) {
  for (size_t i = 0; i < 2 * kPeriod; ++i) {
    int64_t value = ValueAt(i, first, ranks, dtype, op);
    for (int rank = first + 1; rank < first + count; ++rank) {
      value = Apply(op, value, ValueAt(i, rank, ranks, dtype, op));
    }
    Encode(value, op == ReduceOp::kAvg ? count : 1, dtype, &periods_[i * element_size_]);
  }
}

Pattern Pattern::InputOf(int rank, int ranks, DType dtype, ReduceOp op) {
  return {rank, 1, ranks, dtype, op};
}

Pattern Pattern::Reduced(int ranks, DType dtype, ReduceOp op) {
  return {0, ranks, ranks, dtype, op};
}

void Pattern::Write(std::byte* data, size_t count) const {
  for (size_t done = 0; done < count; done += kPeriod) {
    std::memcpy(data + done * element_size_, periods_.data(),
                std::min(kPeriod, count - done) * element_size_);
  }
}

size_t Pattern::CountWrong(const std::byte* data, size_t count, size_t first) const {
  const std::byte* expected = &periods_[first % kPeriod * element_size_];
  size_t wrong = 0;
  for (size_t done = 0; done < count; done += kPeriod) {
    const std::byte* period = data + done * element_size_;
    const size_t bytes = std::min(kPeriod, count - done) * element_size_;
    if (std::memcmp(period, expected, bytes) == 0) continue;
    for (size_t at = 0; at < bytes; at += element_size_) {
      wrong += std::memcmp(period + at, expected + at, element_size_) != 0 ? 1 : 0;
    }
  }
  return wrong;
}

}  // namespace ringmend
