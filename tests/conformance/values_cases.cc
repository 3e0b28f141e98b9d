// Rounding, reproducibility, lists, odd views and refused arguments.
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "absl/time/clock.h"
#include "collectives/types.h"
#include "tests/conformance/rank.h"

namespace ringmend::test {
namespace {

// The sum of 1 to the number of ranks.
int Triangle() { return World().size() * (World().size() + 1) / 2; }

// 256 + 1 is 256 again in bfloat16, so adding in that type would lose every 1.
TEST(Values, BFloat16IsRoundedOnceWhereverTheLargeValueIs) {
  constexpr uint16_t kOne = 0x3f80;
  constexpr uint16_t k256 = 0x4380;
  // By the number of ranks: 256, 256, 258, 260, 260, 260, 262.
  constexpr std::array<int, 8> kStepsAbove256 = {0, 0, 0, 1, 2, 2, 2, 3};
  Group& world = World();
  for (const int64_t count : {1, 50'000}) {
    for (int large = 0; large < world.size(); ++large) {
      std::vector<uint16_t> bits(count, world.rank() == large ? k256 : kOne);
      ASSERT_TRUE(
          Completed(world, world.AllReduce(Tensor(bits.data(), DType::kBFloat16, {count}))));
      ASSERT_EQ(std::ranges::count(bits, k256 + kStepsAbove256.at(world.size())), count);
    }
  }
}

TEST(Values, NaNPropagatesFromEveryRank) {
  Group& world = World();
  for (const ReduceOp op : AllOps()) {
    if (!HasMeaning(op, DType::kFloat32)) continue;
    std::vector<float> values(world.size() + 1, 1);
    values[world.rank()] = NAN;
    ASSERT_TRUE(Completed(world, world.AllReduce(values, op)));
    for (int i = 0; i <= world.size(); ++i) {
      ASSERT_EQ(std::isnan(values[i]), i < world.size()) << NameOf(op) << ", element " << i;
    }
  }
}

// Sums of these inputs depend on the order of additions.
TEST(Values, BitsAreTheSameOnEveryRankHoweverTheyArrive) {
  Group& world = World();
  std::mt19937 random(world.rank());
  for (const size_t count : {100, 20'000}) {
    std::vector<float> input(count);
    for (float& value : input) value = std::lognormal_distribution<float>(0, 4)(random);
    std::vector<float> first = input;
    ASSERT_TRUE(Completed(world, world.AllReduce(first)));
    ASSERT_TRUE(Completed(world, world.Broadcast(first, /*root=*/0)));
    for (int round = 0; round < 25; ++round) {
      std::vector<float> again = input;
      absl::SleepFor(absl::Microseconds(random() % 500));
      ASSERT_TRUE(Completed(world, world.AllReduce(again)));
      ASSERT_TRUE(again == first) << "round " << round << " of " << count << " elements";
    }
  }
}

// One array of every type, in several layouts, and of sizes from none to `largest`.
struct MixedList {
  explicit MixedList(int64_t largest) {
    const std::array<int64_t, 4> counts = {3, largest, 0, 1};
    for (const DType dtype : AllDTypes()) {
      const int i = static_cast<int>(dtype);
      recipes.push_back({.dtype = dtype, .salt = i});
      arrays.emplace_back(World(), dtype, counts[i % counts.size()], static_cast<Layout>(i % 3));
      tensors.push_back(arrays.back().Fill(InputOf(recipes.back(), World().rank())).tensor());
    }
  }
  void ExpectSumOver(const Members& members) const {
    for (size_t i = 0; i < arrays.size(); ++i) {
      EXPECT_TRUE(arrays[i].Holds(ReductionOf(recipes[i], members)));
    }
  }

  std::vector<Recipe> recipes;
  std::vector<Array> arrays;
  std::vector<Tensor> tensors;
};

TEST(Lists, MayMixTypesSizesAndLayouts) {
  Group& world = World();
  const int last = world.size() - 1;
  for (const int64_t largest : {17, 40'001}) {
    const MixedList summed(largest);
    ASSERT_TRUE(Completed(world, world.AllReduce(summed.tensors)));
    summed.ExpectSumOver(world.members());

    const MixedList reduced(largest);
    ASSERT_TRUE(Completed(world, world.Reduce(reduced.tensors, last)));
    reduced.ExpectSumOver(world.rank() == last ? world.members() : Members({world.rank()}));

    const MixedList copied(largest);
    ASSERT_TRUE(Completed(world, world.Broadcast(copied.tensors, last)));
    copied.ExpectSumOver(Members({last}));
  }
}

TEST(Lists, MayBeLong) {
  constexpr int64_t kTensors = 1000;
  constexpr int64_t kEach = 37;
  std::vector<int32_t> values(kTensors * kEach, World().rank() + 1);
  std::vector<Tensor> tensors;
  for (int64_t i = kTensors - 1; i >= 0; --i) {
    tensors.emplace_back(&values[i * kEach], DType::kInt32, Shape{kEach});
  }
  ASSERT_TRUE(Completed(World(), World().AllReduce(tensors)));
  EXPECT_EQ(std::ranges::count(values, Triangle()), std::ssize(values));
}

TEST(Views, AScalarIsATensor) {
  double value = World().rank() + 1;
  ASSERT_TRUE(Completed(World(), World().AllReduce(Tensor(&value, DType::kFloat64, {}))));
  EXPECT_EQ(value, Triangle());
}

TEST(Views, AnEmptyTensorNeedsNoMemory) {
  void* nothing = nullptr;
  EXPECT_TRUE(Completed(World(), World().AllReduce(Tensor(nothing, DType::kFloat32, {4, 0, 2}))));
}

// Elements are matched by their indices, not by their places in memory.
TEST(Views, RanksMayLayOneMatrixOutDifferently) {
  constexpr int64_t kRows = 130;
  constexpr int64_t kColumns = 70;
  std::vector<int32_t> memory(kRows * kColumns);
  const std::array<Shape, 3> strides = {Shape{1, kRows}, Shape{-kColumns, -1}, Shape{kColumns, 1}};
  const Shape& own = strides[World().rank() % strides.size()];
  int32_t* origin = own[0] < 0 ? &memory.back() : memory.data();
  const auto at = [&](int i) -> int32_t& {
    return origin[i / kColumns * own[0] + i % kColumns * own[1]];
  };
  for (int i = 0; i < kRows * kColumns; ++i) at(i) = i * (World().rank() + 1);
  Tensor matrix(origin, DType::kInt32, {kRows, kColumns});
  matrix.strides = own;
  ASSERT_TRUE(Completed(World(), World().AllReduce(matrix)));
  for (int i = 0; i < kRows * kColumns; ++i) ASSERT_EQ(at(i), i * Triangle());
}

TEST(Views, PartsMayBeStacked) {
  const std::array<int32_t, 6> input = {World().rank(), 1, 2, 3, 4, 5};
  std::vector<int32_t> output(input.size() * World().size());
  ASSERT_TRUE(Completed(
      World(), World().AllGather(Tensor(output.data(), DType::kInt32, {World().size(), 2, 3}),
                                 Tensor(input.data(), DType::kInt32, {2, 3}))));
  for (int i = 0; i < std::ssize(output); ++i) ASSERT_EQ(output[i], i % 6 == 0 ? i / 6 : i % 6);
}

TEST(Views, SharedMemoryStartsAsZeros) {
  const Buffer buffer = World().Empty({50, 100}, DType::kInt16).value();
  EXPECT_EQ(Describe(buffer.tensor()), "int16[50,100]");
  const auto* values = static_cast<const int16_t*>(buffer.data());
  EXPECT_EQ(std::count(values, values + 5000, 0), 5000);
  EXPECT_TRUE(Completed(World(), World().AllReduce(World().Empty({0}).value().tensor())));
}

// Only rank 0 makes these calls, so a refusal must not count as a call.
class Refusals : public testing::Test {
 protected:
  void TearDown() override { CheckAllReduce(world_, {}); }

  Group& world_ = World();
  const bool trying_ = world_.rank() == 0;
  std::vector<float> values_ = std::vector<float>(100);
};

TEST_F(Refusals, NameAnOpThatHasNoMeaningForTheType) {
  for (const DType dtype : AllDTypes()) {
    for (const ReduceOp op : AllOps()) {
      if (!trying_ || HasMeaning(op, dtype)) continue;
      const absl::Status status = world_.AllReduce(Tensor(values_.data(), dtype, {2}), op).status();
      EXPECT_TRUE(Refused(status, std::string(NameOf(op)).c_str()));
      EXPECT_TRUE(Refused(status, std::string(NameOf(dtype)).c_str()));
    }
  }
}

TEST_F(Refusals, NameAReadOnlyOutput) {
  if (!trying_) return;
  EXPECT_TRUE(Refused(world_.AllReduce(std::as_const(values_)).status(), "read-only"));
}

TEST_F(Refusals, NameAnOverlap) {
  if (!trying_) return;
  const auto floats = [&](int first, int count) {
    return Tensor(&values_[first], DType::kFloat32, {count});
  };
  const int all = 4 * world_.size();
  EXPECT_TRUE(Refused(world_.AllReduce({floats(0, 8), floats(7, 8)}).status(), "overlap"));
  EXPECT_TRUE(Refused(world_.AllGather(floats(0, all), floats(1, 4)).status(), "overlap"));
  EXPECT_TRUE(Refused(world_.AllToAll(floats(0, all), floats(1, all)).status(), "overlap"));
}

TEST_F(Refusals, NameARankThatIsNoMember) {
  if (!trying_) return;
  EXPECT_TRUE(Refused(world_.Broadcast(values_, /*root=*/99).status(), "99"));
  EXPECT_TRUE(Refused(world_.Send(values_, /*to=*/99).status(), "99"));
  EXPECT_TRUE(Refused(world_.Recv(values_, /*from=*/99).status(), "99"));
  EXPECT_TRUE(Refused(world_.Subgroup({0, 99}).status(), "99"));
}

TEST_F(Refusals, NameABadShape) {
  if (!trying_) return;
  std::vector<float> parts(values_.size() * world_.size() + 1);
  EXPECT_TRUE(Refused(world_.AllGather(parts, values_).status(), "float32["));
  const Tensor negative(values_.data(), DType::kFloat32, {-1});
  EXPECT_TRUE(Refused(world_.AllReduce(negative).status(), "negative"));
  EXPECT_TRUE(Refused(world_.Empty({int64_t{1} << 40, int64_t{1} << 40}).status(), "limit"));
}

}  // namespace
}  // namespace ringmend::test
