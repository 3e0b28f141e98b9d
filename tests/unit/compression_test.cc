// The codec, and the all-reduce that uses it, against the bounds that the manual states.
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "collectives/codec.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "tests/unit/members.h"

namespace ringmend::test {
namespace {

constexpr float kFloatInfinity = std::numeric_limits<float>::infinity();

class Compressed : public testing::TestWithParam<Compression> {
 protected:
  // How many elements share a scale.
  static size_t BlockCount() {
    return GetParam() == Compression::kBFloat16 ? 1 : GetParam() == Compression::kInt8 ? 128 : 64;
  }
  // As in the manual.
  static double Bound() {
    return GetParam() == Compression::kBFloat16 ? 1 / 127.0
           : GetParam() == Compression::kInt8   ? 1 / 126.0
                                                : 1 / 6.9;
  }

  // Each member's result and residual, with a separate output on every other member.
  struct Results {
    std::vector<std::vector<float>> sums;
    std::vector<std::vector<float>> residuals;
  };
  static Results Reduce(const Layout& layout, std::vector<std::vector<float>> inputs, ReduceOp op) {
    Results results{inputs, inputs};
    RunOnEachMember(layout, [&](TestMember& self) {
      std::vector<float>& sum = results.sums[self.rank];
      Call call{.verb = Verb::kAllReduce,
                .op = op,
                .outputs = {View(self.rank % 2 == 0 ? sum : inputs[self.rank])},
                .compression = GetParam()};
      SetSeparateOutputs(call, {View(sum)});
      SetResidual(call, View(results.residuals[self.rank]));
      EXPECT_EQ(self.Run(call), absl::OkStatus());
    });
    return results;
  }
};
INSTANTIATE_TEST_SUITE_P(, Compressed,
                         testing::Values(Compression::kBFloat16, Compression::kInt8,
                                         Compression::kInt4),
                         [](const auto& info) { return std::string(NameOf(info.param)); });

// Of one magnitude, which is anywhere in the range of float32, but for one outlier.
std::vector<std::vector<float>> RandomInputs(std::mt19937& random, size_t members, size_t count) {
  std::normal_distribution<float> normal(0,
                                         std::ldexp(1.0F, static_cast<int>(random() % 160) - 80));
  std::vector<std::vector<float>> inputs(members, std::vector<float>(count));
  for (std::vector<float>& input : inputs) {
    for (float& value : input) value = normal(random);
  }
  inputs[random() % members][random() % count] = normal.stddev() * 1e6F;
  return inputs;
}

std::vector<uint32_t> BitsOfAll(const std::vector<float>& values) {
  std::vector<uint32_t> bits;
  bits.reserve(values.size());
  for (const float value : values) bits.push_back(std::bit_cast<uint32_t>(value));
  return bits;
}

TEST_P(Compressed, SumsAreWithinTheBoundAndResidualsMakeUpTheRest) {
  const std::vector<Layout> layouts = {{LinkKind::kTcp, {0, 1}},
                                       {LinkKind::kTls, {0, 1}},
                                       {LinkKind::kFragmenting, {0, 1, 2}},
                                       {LinkKind::kShm, {0, 1, 0, 1, 0}},
                                       {LinkKind::kTcp, {0, 0, 2, 0}},
                                       {LinkKind::kTcp, {0, 1, 2, 3, 4, 5, 6}}};
  for (uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    const Layout& layout = layouts[seed % layouts.size()];
    // The first is of more than one block.
    const size_t count = seed == 0 ? 2'700'001 : 1 + random() % (seed < 5 ? 200'000 : 3000);
    const auto inputs = RandomInputs(random, layout.hosts.size(), count);
    const ReduceOp op = seed % 3 == 1 ? ReduceOp::kAvg : ReduceOp::kSum;
    const double divisor = op == ReduceOp::kAvg ? static_cast<double>(inputs.size()) : 1;
    const Results results = Reduce(layout, inputs, op);
    for (const std::vector<float>& sum : results.sums) ASSERT_TRUE(sum == results.sums[0]);

    double largest = 0;  // The sum over the members of the block's largest magnitude.
    size_t inexact = 0;
    for (size_t i = 0; i < count; ++i) {
      if (i % BlockCount() == 0) {
        largest = 0;
        for (const std::vector<float>& input : inputs) {
          const auto [least, most] =
              std::minmax_element(&input[i], input.data() + std::min(count, i + BlockCount()));
          largest += std::max(-*least, *most);
        }
      }
      double error = -results.sums[0][i] * divisor;
      for (const std::vector<float>& input : inputs) error += input[i];
      if (std::abs(error) > largest * Bound()) FAIL() << "element " << i << " misses by " << error;
      inexact += std::abs(error) > largest * 1e-6 ? 1 : 0;
      for (const std::vector<float>& residual : results.residuals) error -= residual[i];
      if (std::abs(error) > largest * 1e-6) FAIL() << "the residuals of element " << i;
    }
    EXPECT_GE(inexact, count / 2);
  }
  EXPECT_EQ(ErrorBoundOf(GetParam()), Bound());
}

TEST_P(Compressed, NanAndInfinityPropagateAndLeaveTheirNeighboursFinite) {
  std::vector<std::vector<float>> inputs(3, std::vector<float>(1000, 1));
  for (const size_t first : {0, 900}) {
    inputs[0][first] = std::nanf("");
    inputs[1][first + 1] = kFloatInfinity;
    inputs[2][first + 2] = -kFloatInfinity;
    inputs[1][first + 3] = kFloatInfinity;
    inputs[2][first + 3] = -kFloatInfinity;
  }
  const Results results = Reduce({LinkKind::kTcp, {0, 1, 2}}, inputs, ReduceOp::kSum);
  const std::vector<float>& sum = results.sums[0];
  for (const size_t first : {0, 900}) {
    EXPECT_TRUE(std::isnan(sum[first]) && std::isnan(sum[first + 3]));
    EXPECT_EQ(sum[first + 1], kFloatInfinity);
    EXPECT_EQ(sum[first + 2], -kFloatInfinity);
    EXPECT_NEAR(sum[first + 4], 3, 1e-5);
  }
  for (size_t member = 0; member < inputs.size(); ++member) {
    EXPECT_EQ(BitsOfAll(results.sums[member]), BitsOfAll(sum));
    for (const float lost : results.residuals[member]) ASSERT_TRUE(std::isfinite(lost));
  }
}

TEST_P(Compressed, MembersOfOneHostLoseNothing) {
  std::vector<std::vector<float>> inputs(3, std::vector<float>(1000));
  for (std::vector<float>& input : inputs) std::iota(input.begin(), input.end(), 1000.0F);
  const Results results = Reduce({LinkKind::kShm, {0, 0, 0}}, inputs, ReduceOp::kSum);
  for (size_t i = 0; i < inputs[0].size(); ++i) ASSERT_EQ(results.sums[1][i], 3 * inputs[0][i]);
  for (const auto& residual : results.residuals) EXPECT_EQ(std::ranges::count(residual, 0), 1000);
}

TEST_P(Compressed, TakesAListOfAllFloatTypes) {
  for (const std::vector<int>& hosts : {std::vector{0, 1, 2}, std::vector{0, 1, 0}}) {
    RunOnEachMember({LinkKind::kTcp, hosts}, [](TestMember& self) {
      std::vector<double> doubles(301, 2);
      std::vector<uint16_t> halves(77, 0x4000);
      std::vector<uint16_t> brains(5, 0x4000);
      ASSERT_EQ(self.Run({.verb = Verb::kAllReduce,
                          .outputs = {View(doubles), View(halves, DType::kFloat16),
                                      View(brains, DType::kBFloat16)},
                          .compression = GetParam()}),
                absl::OkStatus());
      for (const double value : doubles) ASSERT_NEAR(value, 6, 1e-5);
      EXPECT_EQ(std::ranges::count(halves, 0x4600), 77);
      EXPECT_EQ(std::ranges::count(brains, 0x40c0), 5);
    });
  }
}

TEST_P(Compressed, EveryInstructionSetGivesTheSameBits) {
  std::mt19937 random(1);
  std::vector<float> values = RandomInputs(random, 1, 5003)[0];
  values[3] = std::nanf("");
  values[300] = std::numeric_limits<float>::max();
  std::fill_n(&values[512], 128, std::numeric_limits<float>::denorm_min());
  std::vector<std::pair<std::vector<std::byte>, std::vector<uint32_t>>> results;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    std::vector<std::byte> encoded(1 + EncodedSize(GetParam(), values.size()));
    std::vector<float> decoded(values.size());
    Encode(GetParam(), values.data(), values.size(), &encoded[1]);
    Decode(GetParam(), &encoded[1], values.size(), decoded.data());
    EXPECT_TRUE(GetParam() == Compression::kBFloat16 || std::isfinite(decoded[300]));
    results.emplace_back(encoded, BitsOfAll(decoded));
    EXPECT_TRUE(results.back() == results.front()) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Compression, IsPartOfTheSignature) {
  RunOnEachMember({LinkKind::kTcp, {0, 1}}, [](TestMember& self) {
    std::vector<float> values(4, 1);
    EXPECT_EQ(self.Run({.verb = Verb::kAllReduce,
                        .outputs = {View(values)},
                        .compression = self.rank == 0 ? Compression::kNone : Compression::kInt4}),
              absl::FailedPreconditionError(
                  "ranks disagree about a call: rank 0 made all_reduce(float32[4], op=sum) as call "
                  "1, but rank 1 made all_reduce(float32[4], op=sum, compress=int4) as call 1"));
  });
}

}  // namespace
}  // namespace ringmend::test
