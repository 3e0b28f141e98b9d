// Ranks that are late, busy or done, and so are not lost.
#include <sched.h>

#include <csignal>

#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

using Slow = testing::TestWithParam<Hosting>;

TEST_P(Slow, ARankThatNeverCallsIsNamedByThoseWhoWait) {
  Cluster job({.hosting = GetParam()});
  job.Start({"init", "allreduce", "2: pause", "allreduce timeout=2s"});
  EXPECT_TRUE(job.AllPrint("failed: DEADLINE_EXCEEDED [2]", /*except=*/2));
  EXPECT_TRUE(job.AllExit(1, /*except=*/2));
  job.trainer(2).Signal(SIGUSR1);
  EXPECT_TRUE(job.trainer(2).Prints("failed: DEADLINE_EXCEEDED [2]"));
}

TEST_P(Slow, TheTimeoutSettingBoundsAReceive) {
  Cluster job({.ranks = 2, .hosting = GetParam(), .settings = {{"timeout", "2s"}}});
  job.Start({"init", "0: pause", "recv from=0"});
  EXPECT_TRUE(job.trainer(1).Prints("failed: DEADLINE_EXCEEDED [0]"));
}

INSTANTIATE_TEST_SUITE_P(, Slow, kBothHostings, testing::PrintToStringParamName());

// The warning comes after 30 s, which is ten times the default failure-timeout.
TEST(Late, ARankIsNamedInAWarningAndNotLost) {
  Cluster job({.hosting = Hosting::kMixed});
  job.Start({"init", "0: pause", "allreduce"});
  for (const int rank : {1, 2, 3}) ASSERT_TRUE(job.worker(rank).Prints("waiting for rank 0"));
  job.trainer(0).Signal(SIGUSR1);
  EXPECT_TRUE(job.Finishes());
}

TEST(Busy, OversubscribedCoresLoseNoOne) {
  // Twelve processes on one core, half of whose trainers spin while the others wait for them.
  Cluster job({.ranks = 8,
               .hosting = Hosting::kMixed,
               .settings = kQuickVerdicts,
               .wrapper = {"taskset", "--cpu-list", std::to_string(sched_getcpu())}});
  job.Start({"init", "0,1,2,3: spin for=3s", "allreduce shape=100000 times=20"});
  EXPECT_TRUE(job.Finishes());
}

using FullLink = NetworkTest;

TEST_F(FullLink, LosesNoOne) {
  const Network network(2);
  for (const int host : {0, 1}) network.Throttle(host, "16mbit");
  for (const char* transport : {"tcp", "tcp_tls", "grpc"}) {
    Cluster job({2, Hosting::kEmbedded, OverLink(transport, kQuickVerdicts), &network});
    job.Start({"init", "allreduce shape=1500000"});  // Three seconds at that rate.
    EXPECT_TRUE(job.Finishes()) << transport;
  }
}

using Finish = testing::TestWithParam<Hosting>;

TEST_P(Finish, OneRankMaySaveLongAfterTheOthersClosed) {
  Cluster job({.hosting = GetParam(), .settings = kQuickVerdicts});
  job.Start({"init", "allreduce times=3", "0: sleep for=5s", "close"});
  EXPECT_TRUE(job.Finishes());
  EXPECT_TRUE(job.worker(0).NeverPrinted("lost rank"));
}

TEST_P(Finish, TheOthersMayGoOnInASubgroup) {
  Cluster job({.hosting = GetParam()});
  job.Start({"init", "allreduce", "0,2: pause", "0,2: subgroup ranks=0,2", "0,2: allreduce sub"});
  for (const int rank : {1, 3}) ASSERT_TRUE(job.worker(rank).Exits(0));
  for (const int rank : {0, 2}) job.trainer(rank).Signal(SIGUSR1);
  EXPECT_TRUE(job.Finishes());
}

TEST_P(Finish, ARankWithFewerBatchesIsNamed) {
  Cluster job({.hosting = GetParam(), .settings = kNoVerdictOnSilence});
  job.Start({"init", "allreduce times=3", "0,1,2: allreduce times=2"});
  EXPECT_TRUE(job.OthersLose(3));
  EXPECT_TRUE(job.AllPrint("done: allreduce times=3"));
  EXPECT_TRUE(job.AllPrint("has finished", /*except=*/3));
  EXPECT_TRUE(job.trainer(3).Exits(0));
}

TEST(Transfers, DoNotCountTheTimeBetweenThemTowardsATimeout) {
  Cluster job({.ranks = 2, .hosting = Hosting::kEmbedded, .settings = {{"transport", "tcp"}}});
  job.Start({"init", "0: send to=1", "1: recv from=0", "sleep for=3s", "barrier",
             "0: send to=1 timeout=2900ms", "1: recv from=0 timeout=2900ms"});
  EXPECT_TRUE(job.Finishes());
}

TEST_P(Finish, EndsAReceiveFromThatRank) {
  Cluster job({.ranks = 2, .hosting = GetParam(), .settings = kNoVerdictOnSilence});
  job.Start({"init", "0: recv from=1"});
  EXPECT_TRUE(job.OthersLose(1));
  EXPECT_TRUE(job.trainer(0).Prints("has finished"));
}

TEST_P(Finish, EndsTransfersThatTheClosingPeerWillNeverMatch) {
  for (const std::string call : {"recv async from=", "send async to="}) {
    Cluster job({.ranks = 2, .hosting = GetParam(), .settings = kNoVerdictOnSilence});
    job.Start({"init", "0: " + call + "1", "1: " + call + "0", "close", "wait"});
    EXPECT_TRUE(job.trainer(0).Prints("failed: UNAVAILABLE [1] rank 1 has finished"));
    EXPECT_TRUE(job.trainer(1).Prints("failed: UNAVAILABLE [0] rank 0 has finished"));
  }
}

TEST_P(Finish, EndsASendWhoseOfferWentOverALink) {
  Cluster job({.ranks = 2, .hosting = GetParam(), .settings = kNoVerdictOnSilence});
  job.Start({"init", "0: send to=1 times=4", "1: recv from=0 times=3"});
  EXPECT_TRUE(job.trainer(0).Prints("failed: UNAVAILABLE [1] rank 1 has finished"));
  EXPECT_TRUE(job.trainer(1).Exits(0));
}

TEST_P(Finish, StillMatchesTheTransfersOfARankThatIsClosing) {
  Cluster job({.ranks = 2, .hosting = GetParam(), .settings = kNoVerdictOnSilence});
  job.Start({"init", "0: send async to=1 tag=1", "0: close", "1: recv async from=0 tag=2",
             "1: sleep for=500ms", "1: recv from=0 tag=1", "wait"});
  EXPECT_TRUE(job.trainer(0).Exits(0));
  EXPECT_TRUE(job.trainer(1).Prints("done: 1: recv from=0 tag=1"));
  EXPECT_TRUE(job.trainer(1).Prints("failed: UNAVAILABLE [0] rank 0 has finished"));
}

// A rank that is done with the last call may be gone before the others are.
TEST_P(Finish, RightAfterTheLastCallFailsNoOne) {
  for (const char* transport : {"shm", "tcp", "tcp_tls", "grpc"}) {
    for (const char* call : {"broadcast shape=500000", "reduce shape=500000", "barrier"}) {
      Cluster job({.hosting = GetParam(), .settings = OverLink(transport)});
      job.Start({"init", call});
      ASSERT_TRUE(job.Finishes()) << call << " over " << transport;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Finish, kBothHostings, testing::PrintToStringParamName());

}  // namespace
}  // namespace ringmend::test
