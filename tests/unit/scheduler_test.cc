#include "client/scheduler.h"

#include <future>
#include <numeric>
#include <vector>

#include "gtest/gtest.h"

namespace ringmend {
namespace {

constexpr Scheduler::QueueKey kCollectives;

class SchedulerTest : public testing::Test {
 protected:
  void Drain() {
    ASSERT_TRUE(scheduler_.Close(absl::Minutes(1)));
    scheduler_.Join();
  }

  Scheduler scheduler_;
};

TEST_F(SchedulerTest, KeepsTheOrderOfQueuedAndDirectCalls) {
  std::vector<int> order;
  for (int i = 0; i < 2000; ++i) {
    const auto call = [&order, i] { order.push_back(i); };
    if (i % 3 != 0 && scheduler_.TryAcquire(kCollectives)) {
      call();
      scheduler_.Release(kCollectives);
    } else {
      ASSERT_EQ(scheduler_.Submit(kCollectives, call), absl::OkStatus());
    }
  }
  Drain();
  std::vector<int> expected(2000);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(order, expected);
  EXPECT_EQ(scheduler_.Submit(kCollectives, [] {}).message(), "the group is closed");
}

TEST_F(SchedulerTest, RunsQueuesConcurrentlyUpToTheLimit) {
  std::promise<void> gate;
  const std::shared_future<void> open = gate.get_future();
  const auto wait_with = [&](size_t tag) {
    return scheduler_.Submit({Verb::kRecv, 1, static_cast<int>(tag)}, [open] { open.wait(); });
  };
  for (size_t tag = 0; tag < Scheduler::kMaxTransferQueues; ++tag) EXPECT_TRUE(wait_with(tag).ok());
  EXPECT_EQ(wait_with(Scheduler::kMaxTransferQueues).code(), absl::StatusCode::kInvalidArgument);
  EXPECT_TRUE(scheduler_.Submit(kCollectives, [&] { gate.set_value(); }).ok());
  Drain();
}

}  // namespace
}  // namespace ringmend
