// Ranks that are told to stop, and ranks that fork.
#include <csignal>

#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

using Stop = testing::TestWithParam<Hosting>;

TEST_P(Stop, AnInterruptEndsInit) {
  Cluster job({.ranks = 2, .hosting = GetParam()});
  job.StartRank(0, {"interruptible", "init"});
  ASSERT_TRUE(job.trainer(0).Prints("done: interruptible"));
  ASSERT_TRUE(job.worker(0).Prints("waiting for rank 1"));
  job.trainer(0).Signal(SIGINT);
  EXPECT_TRUE(job.trainer(0).Prints("failed: CANCELLED"));
  EXPECT_TRUE(job.trainer(0).Exits(1));
  EXPECT_TRUE(job.worker(0).Wait());
}

// The interrupted process stays, so only its own word can tell the others.
TEST_P(Stop, AnInterruptEndsACollectiveAndPeersAreTold) {
  Cluster job({.hosting = GetParam(), .settings = kNoVerdictOnSilence});
  job.Start({"interruptible", "init", "allreduce", "1: watch", "3: pause", "allreduce"});
  ASSERT_TRUE(job.AllPrint("done: allreduce"));
  job.trainer(1).Signal(SIGINT);
  EXPECT_TRUE(job.trainer(1).Prints("failed: CANCELLED"));
  for (const int rank : {0, 2}) EXPECT_TRUE(job.trainer(rank).Prints("failed: UNAVAILABLE [1]"));
  EXPECT_TRUE(job.trainer(0).Prints("interrupted"));
}

TEST_P(Stop, AbortGivesItsReasonToEveryRank) {
  Cluster job({.hosting = GetParam(), .settings = kNoVerdictOnSilence});
  job.Start({"init", "barrier", "2: pause", "2: abort", "2: pause", "allreduce"});
  ASSERT_TRUE(job.AllPrint("done: barrier"));
  job.trainer(2).Signal(SIGUSR1);
  EXPECT_TRUE(job.OthersLose(2));
  EXPECT_TRUE(job.AllPrint("the script said so", /*except=*/2));
}

TEST_P(Stop, CloseDoesNotWaitForAFrozenPeer) {
  Cluster job({.hosting = GetParam(), .settings = kQuickVerdicts});
  job.Start({"init", "pause", "close"});
  ASSERT_TRUE(job.AllPrint("paused"));
  job.worker(3).Freeze();
  for (const int rank : {0, 1, 2}) job.trainer(rank).Signal(SIGUSR1);
  EXPECT_TRUE(job.AllExit(0, /*except=*/3));
}

TEST_P(Stop, AGroupThatACallbackDropsIsClosedBeforeTheProcessExits) {
  Cluster job({.ranks = 2, .hosting = GetParam()});
  job.StartRank(0, {"init", "drop-on-done"});
  job.StartRank(1, {"init", "pause", "barrier", "barrier"});
  ASSERT_TRUE(job.trainer(0).Prints("the callback is set") && job.trainer(1).Prints("paused"));
  job.trainer(1).Signal(SIGUSR1);
  EXPECT_TRUE(job.trainer(0).Exits(0));
  EXPECT_TRUE(job.trainer(1).Prints("failed: UNAVAILABLE [0] rank 0 has finished"));
  EXPECT_TRUE(job.trainer(1).NeverPrinted("lost"));
}

INSTANTIATE_TEST_SUITE_P(, Stop, kBothHostings, testing::PrintToStringParamName());

TEST(Sigterm, ToADaemonFailsTheJobAndNamesIt) {
  Cluster job({.settings = kNoVerdictOnSilence});
  job.Start({"init", "allreduce forever"});
  ASSERT_TRUE(job.AllPrint("under way"));
  job.daemon(0).Signal(SIGTERM);
  EXPECT_TRUE(job.OthersLose(0));
  EXPECT_TRUE(job.trainer(0).Prints("failed: ABORTED"));
  EXPECT_TRUE(job.daemon(0).Wait());
}

using Fork = testing::TestWithParam<Hosting>;

TEST_P(Fork, ChildrenThatOutliveTheJobAreHarmless) {
  Cluster job({.hosting = GetParam()});
  job.Start({"init", "allreduce shared", "fork", "allreduce shape=300000 times=5"});
  EXPECT_TRUE(job.Finishes());
}

TEST_P(Fork, AChildThatUsesTheGroupGetsAnErrorAndHarmsNoOne) {
  Cluster job({.ranks = 2, .hosting = GetParam()});
  job.Start({"init", "fork-and-call", "allreduce times=5"});
  EXPECT_TRUE(job.AllPrint("the child's status is 0"));
  EXPECT_TRUE(job.AllPrint("forked"));
  EXPECT_TRUE(job.Finishes());
}

TEST_P(Fork, AChildDoesNotHideItsParentsDeath) {
  Cluster job({.hosting = GetParam(), .settings = kQuickVerdicts});
  job.Start({"init", "fork", "allreduce forever"});
  ASSERT_TRUE(job.AllPrint("under way"));
  job.trainer(2).Kill();
  EXPECT_TRUE(job.OthersLose(2));
}

INSTANTIATE_TEST_SUITE_P(, Fork, kBothHostings, testing::PrintToStringParamName());

}  // namespace
}  // namespace ringmend::test
