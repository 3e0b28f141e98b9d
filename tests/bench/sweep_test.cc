#include "cli/bench/sweep.h"

#include <cstring>
#include <sstream>
#include <string>

#include "absl/strings/match.h"
#include "cli/bench/pattern.h"
#include "gtest/gtest.h"

namespace ringmend {
namespace {

// The first of two ranks, in a library that gets the last elements of an all-reduce wrong.
class FaultyBackend : public BenchBackend {
 public:
  explicit FaultyBackend(size_t faults) : faults_(faults) {}

  int index() const override { return 0; }
  int size() const override { return 2; }
  absl::StatusOr<double> Max(double value) override { return value; }

  absl::Status Repeat(const BenchCall& call, int64_t /*times*/) override {
    std::vector<float> other(call.count);
    Pattern::InputOf(1, 2, call.dtype, call.op)
        .Write(reinterpret_cast<std::byte*>(other.data()), call.count);
    auto* own = reinterpret_cast<float*>(call.input);
    for (size_t i = 0; i < call.count; ++i) own[i] += i + faults_ < call.count ? other[i] : 0.5F;
    return absl::OkStatus();
  }

 private:
  const size_t faults_;
};

TEST(SweepTest, CountsWrongElementsAndFails) {
  for (const size_t faults : {0, 3}) {
    FaultyBackend backend(faults);
    std::ostringstream out;
    const absl::Status status = Sweep({.sizes = {40000}, .seconds = 0, .json = true}, backend, out);
    EXPECT_EQ(status.code(), faults == 0 ? absl::StatusCode::kOk : absl::StatusCode::kDataLoss);
    EXPECT_TRUE(absl::StrContains(out.str(), R"("size":40000,"count":10000,)")) << out.str();
    EXPECT_TRUE(out.str().ends_with("\"wrong\":" + std::to_string(faults) + "}\n")) << out.str();
  }
}

TEST(SweepTest, NoticesDataInTheWrongPlace) {
  const Pattern pattern = Pattern::InputOf(0, 2, DType::kUInt8, ReduceOp::kSum);
  std::vector<std::byte> data(8192);
  pattern.Write(data.data(), data.size());
  EXPECT_EQ(pattern.CountWrong(&data[4096], 4096, 4096), 0);
  EXPECT_GT(pattern.CountWrong(&data[4096], 4096, 0), 3000);
}

TEST(SweepTest, TimesTheMedianBatchAndLeavesOutShortOnes) {
  const std::vector<double> batches = {0.001, 0.2, 0.6, 0.1, 0.2};
  std::vector<int64_t> calls;
  const absl::StatusOr<double> seconds = TimeCalls(
      1,
      [&](int64_t times) {
        calls.push_back(times);
        return absl::OkStatus();
      },
      [&](double) -> absl::StatusOr<double> { return batches.at(calls.size() - 1); });
  EXPECT_EQ(calls, (std::vector<int64_t>{1, 2, 2, 2, 2}));
  EXPECT_DOUBLE_EQ(seconds.value(), 0.1);
}

TEST(SweepTest, NamesBadOptions) {
  const std::pair<BenchOptions, const char*> cases[] = {
      {{.collectives = {"allreduce"}}, "\"allreduce\"; use one of all-reduce"},
      {{.dtypes = {"float33"}}, "float33"},
      {{.dtypes = {"int32"}, .op = "avg"}, "int32"},
      {{.min_bytes = 0}, "--min-bytes"},
      {{.min_bytes = 9, .max_bytes = 8}, "--min-bytes"},
      {{.max_bytes = UINT64_MAX}, "exceeds this host's memory"},
      {{.step_factor = 1}, "--step-factor"},
      {{.seconds = -1}, "--seconds"},
  };
  for (const auto& [options, text] : cases) {
    EXPECT_TRUE(absl::StrContains(CheckBenchOptions(options), text)) << text;
  }
  EXPECT_EQ(CheckBenchOptions({}), "");
}

}  // namespace
}  // namespace ringmend
