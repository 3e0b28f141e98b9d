// What each rank puts in and what must come out, worked out one element at a time. It shares no
// arithmetic with the library.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ringmend/outcome.h"
#include "ringmend/tensor.h"

namespace ringmend::test {

// Test data repeats after this many elements, which makes a large tensor cheap to fill and check.
// It is prime, so a block that lands in the wrong place does not line up.
inline constexpr int64_t kPeriod = 251;

// The bytes of one period.
using Pattern = std::string;

struct Recipe {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  int salt = 0;  // Recipes that differ in it give unrelated data.
};

// Integers use all their bits. Floats are such that `op` over seven ranks is exact in float32, in
// any order, and is not exact in 16 bits: so rounding twice shows.
Pattern InputOf(const Recipe& recipe, int rank);

Pattern ReductionOf(const Recipe& recipe, const Members& members);

std::vector<DType> AllDTypes();
std::vector<ReduceOp> AllOps();
bool HasMeaning(ReduceOp op, DType dtype);

// Whether two elements are equal: in bits, but for the sign of a zero in a complex number, which
// depends on the order of a product.
bool SameElement(DType dtype, const char* a, const char* b);

}  // namespace ringmend::test
