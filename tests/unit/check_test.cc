#include "collectives/check.h"

#include <array>
#include <numeric>
#include <string>

#include "collectives/layout.h"
#include "gtest/gtest.h"

namespace ringmend {
namespace {

class Check : public testing::Test {
 protected:
  Tensor At(size_t first, Shape shape, Shape strides = {}) {
    Tensor tensor(&memory_.at(first), DType::kInt32, std::move(shape));
    tensor.strides = std::move(strides);
    return tensor;
  }

  // For rank 4, in a group with rank 2.
  static std::string Problem(const Call& call) {
    const Members members({2, 4});
    absl::Status status = CheckCall(call, 4, members);
    if (status.ok()) status = CheckMemory(call, 4, members);
    return std::string(status.message());
  }

  std::array<int32_t, 24> memory_{};
};

TEST_F(Check, NamesTheArgumentThatIsWrong) {
  EXPECT_EQ(Problem({.verb = Verb::kAllReduce, .op = ReduceOp::kAvg, .outputs = {At(0, {4})}}),
            "all_reduce: the tensor: op avg is not defined for int32");
  EXPECT_EQ(Problem({.verb = Verb::kBroadcast, .root = 3}),
            "broadcast: the root, rank 3, is not in this group of ranks 2, 4");
  EXPECT_EQ(Problem({.verb = Verb::kSend, .root = 4}), "send: the peer is this rank itself");
  EXPECT_EQ(Problem({.verb = Verb::kAllGather, .outputs = {At(0, {5})}, .inputs = {At(8, {2})}}),
            "all_gather: the output, int32[5], does not divide into 2 equal parts");
  EXPECT_EQ(Problem({.verb = Verb::kAllReduce, .outputs = {At(0, {4}), At(3, {4})}}),
            "all_reduce: tensor 0 overlaps tensor 1");
  EXPECT_EQ(Problem({.verb = Verb::kAllReduce, .outputs = {At(0, {4}, {0})}}),
            "all_reduce: the tensor has strides under which its elements overlap");
}

TEST_F(Check, RefusesStridesThatNoMemoryCouldHave) {
  for (const int64_t stride : {INT64_MAX, INT64_MIN, int64_t{1} << 62, -(int64_t{1} << 55)}) {
    EXPECT_EQ(Problem({.verb = Verb::kAllReduce, .outputs = {At(0, {4}, {stride})}}),
              "all_reduce: the tensor has strides that reach beyond any memory");
    EXPECT_EQ(Problem({.verb = Verb::kAllReduce, .outputs = {At(0, {1, 4}, {stride, 2})}}), "");
  }
}

TEST_F(Check, RefusesReadOnlyMemoryOnlyWhereItWouldBeWritten) {
  Tensor tensor = At(0, {4});
  tensor.read_only = true;
  EXPECT_EQ(Problem({.verb = Verb::kBroadcast, .root = 4, .outputs = {tensor}}), "");
  EXPECT_EQ(Problem({.verb = Verb::kBroadcast, .root = 2, .outputs = {tensor}}),
            "broadcast: the tensor is read-only");
}

TEST_F(Check, AllowsOnlyTheOwnPartInPlace) {
  EXPECT_EQ(Problem({.verb = Verb::kAllGather, .outputs = {At(0, {8})}, .inputs = {At(4, {4})}}),
            "");
  EXPECT_EQ(Problem({.verb = Verb::kAllGather, .outputs = {At(0, {8})}, .inputs = {At(0, {4})}}),
            "all_gather: the output overlaps the input");
}

TEST_F(Check, TellsColumnsOfOneMatrixApart) {
  const auto problem = [&](size_t second) {
    return Problem(
        {.verb = Verb::kAllReduce, .outputs = {At(0, {3, 2}, {4, 1}), At(second, {3, 2}, {4, 1})}});
  };
  EXPECT_EQ(problem(2), "");
  EXPECT_NE(problem(1), "");
  EXPECT_NE(problem(3), "");
}

TEST_F(Check, PacksFromTheMiddleOfATransposedAndReversedTensor) {
  std::iota(memory_.begin(), memory_.end(), 0);
  std::array<int32_t, 4> packed{};
  Pack(At(2, {3, 2}, {-1, 3}), sizeof(int32_t), std::as_writable_bytes(std::span(packed)));
  EXPECT_EQ(packed, (std::array{5, 1, 4, 0}));
}

}  // namespace
}  // namespace ringmend
