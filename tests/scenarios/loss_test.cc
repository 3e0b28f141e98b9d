// Ranks that die, freeze or are cut off.
#include <csignal>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

const Command kTraining = {"init", "allreduce shape=300000 forever"};

void ExpectFullReport(Cluster& job, int victim) {
  ASSERT_TRUE(job.OthersLose(victim));
  const std::string verdict = absl::StrCat("lost rank ", victim, " (", job.AddressOf(victim), ")");
  for (int rank = 0; rank < job.size(); ++rank) {
    if (rank == victim) continue;
    EXPECT_TRUE(job.worker(rank).Prints(absl::StrCat("ringmend[", rank, "]: ", verdict)));
    EXPECT_TRUE(
        job.trainer(rank).Prints(absl::StrCat("failed: UNAVAILABLE [", victim, "] ", verdict)));
    EXPECT_TRUE(
        job.trainer(rank).Prints(absl::StrCat("later: UNAVAILABLE [", victim, "] ", verdict)));
  }
}

using Kill = testing::TestWithParam<std::string>;  // The transport.

TEST_P(Kill, OfEachRankInTurnIsNamedByAllSurvivors) {
  for (const std::string target : {"embedded trainer", "trainer", "daemon"}) {
    for (int victim = 0; victim < 4 && !HasFailure(); ++victim) {
      SCOPED_TRACE(absl::StrCat(target, " ", victim));
      const SettingTexts settings = OverLink(GetParam(), kNoVerdictOnSilence);
      const bool embedded = target == "embedded trainer";
      Cluster job(
          {.hosting = embedded ? Hosting::kEmbedded : Hosting::kDaemon, .settings = settings});
      job.Start(kTraining);
      ASSERT_TRUE(job.AllPrint("under way"));
      (target == "daemon" ? job.daemon(victim) : job.trainer(victim)).Kill();
      ExpectFullReport(job, victim);
      if (target == "daemon") {
        EXPECT_TRUE(job.trainer(victim).Prints("failed: ABORTED"));
      }
      for (int rank = 0; !embedded && rank < job.size(); ++rank) {
        EXPECT_TRUE(job.daemon(rank).Wait()) << "daemon " << rank << " stays";
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Kill, testing::Values("shm", "tcp", "tcp_tls", "grpc"),
                         [](const auto& info) { return info.param; });

using Loss = testing::TestWithParam<Hosting>;

TEST_P(Loss, NamesThePendingCall) {
  Cluster job({.hosting = GetParam(), .settings = kNoVerdictOnSilence});
  job.Start({"init", "1: pause", "broadcast shape=7,9 dtype=int16 async", "wait"});
  ASSERT_TRUE(job.AllPrint("done: broadcast", /*except=*/1));
  job.trainer(1).Kill();
  EXPECT_TRUE(job.OthersLose(1));
  EXPECT_TRUE(job.AllPrint("int16[7,9]", /*except=*/1));
}

TEST_P(Loss, IsLoggedWhileNoCallIsPending) {
  Cluster job({.hosting = GetParam(), .settings = kQuickVerdicts});
  job.Start({"init", "pause"});
  ASSERT_TRUE(job.AllPrint("paused"));
  job.trainer(3).Kill();
  for (int rank = 0; rank < 3; ++rank) EXPECT_TRUE(job.worker(rank).Prints("lost rank 3"));
}

TEST_P(Loss, AbortsCallsInEveryGroup) {
  Cluster job({.hosting = GetParam(), .settings = kNoVerdictOnSilence});
  job.Start({"init", "subgroup ranks=0,1,2,3", "allreduce sub", "2: pause", "allreduce async",
             "allreduce sub async", "recv from=2 async", "wait"});
  ASSERT_TRUE(job.AllPrint("done: recv", /*except=*/2));
  ASSERT_TRUE(job.trainer(2).Prints("paused"));
  job.trainer(2).Kill();
  for (const int rank : {0, 1, 3}) {
    EXPECT_TRUE(job.trainer(rank).Prints("failed: UNAVAILABLE [2]", 3));
  }
}

TEST_P(Loss, DoesNotFollowFromAFreezeOfHalfTheTimeout) {
  Cluster job({.hosting = GetParam(), .settings = {{"failure-timeout", "3s"}}});
  job.Start({"init", "2: pause", "allreduce times=20"});
  ASSERT_TRUE(job.trainer(2).Prints("paused"));
  job.worker(2).Freeze();
  absl::SleepFor(absl::Milliseconds(1500));
  job.worker(2).Thaw();
  job.trainer(2).Signal(SIGUSR1);
  EXPECT_TRUE(job.Finishes());
}

// The survivors stay, so the rank that wakes has someone to harm.
TEST_P(Loss, FollowsFromALongFreezeAndTheWakerAccusesNoOne) {
  Cluster job({.hosting = GetParam(), .settings = kQuickVerdicts});
  job.Start({"init", "0,2,3: watch", "allreduce shape=300000 shared forever"});
  ASSERT_TRUE(job.AllPrint("under way"));
  job.trainer(1).Freeze();
  ASSERT_TRUE(job.AllPrint("paused", /*except=*/1));
  job.trainer(1).Thaw();
  EXPECT_TRUE(job.trainer(1).Prints("failed: ABORTED"));
  EXPECT_TRUE(job.trainer(1).Exits(1));
  for (const int rank : {0, 2, 3}) job.trainer(rank).Signal(SIGUSR1);
  EXPECT_TRUE(job.AllPrint("untouched", /*except=*/1));
  ExpectFullReport(job, 1);
  for (const int rank : {0, 2, 3}) {
    EXPECT_TRUE(job.worker(1).NeverPrinted(absl::StrCat("lost rank ", rank)));
  }
}

TEST_P(Loss, DoesNotFollowFromAPauseOfTheWholeJob) {
  Cluster job({.hosting = GetParam(), .settings = kQuickVerdicts});
  job.Start({"init", "pause", "allreduce times=20"});
  ASSERT_TRUE(job.AllPrint("paused"));
  for (const int signal : {SIGSTOP, SIGCONT, SIGUSR1}) {
    for (int rank = 0; rank < job.size(); ++rank) {
      job.trainer(rank).Signal(signal);
      if (job.HasDaemon(rank) && signal != SIGUSR1) job.daemon(rank).Signal(signal);
    }
    absl::SleepFor(absl::Milliseconds(signal == SIGSTOP ? 2000 : 300));
  }
  EXPECT_TRUE(job.Finishes());
}

INSTANTIATE_TEST_SUITE_P(, Loss, kBothHostings, testing::PrintToStringParamName());

using Freeze = testing::TestWithParam<std::string>;  // The transport.

// The daemon wakes to find the data of a call whose buffer its trainer has taken back.
TEST_P(Freeze, OfADaemonLeavesAReturnedBufferAlone) {
  Cluster job({.ranks = 2, .settings = OverLink(GetParam(), kQuickVerdicts)});
  job.Start({"init", "0: pause", "1: watch", "broadcast shape=4000000 shared async", "wait"});
  ASSERT_TRUE(job.trainer(0).Prints("paused"));
  ASSERT_TRUE(job.trainer(1).Prints("done: broadcast"));
  absl::SleepFor(absl::Milliseconds(300));  // Nothing shows when the call reaches the daemon.
  job.daemon(1).Freeze();
  job.trainer(0).Signal(SIGUSR1);
  EXPECT_TRUE(job.OthersLose(1));
  ASSERT_TRUE(job.trainer(1).Prints("paused"));
  EXPECT_TRUE(job.trainer(1).Prints("failed: ABORTED"));
  job.daemon(1).Thaw();
  EXPECT_TRUE(job.daemon(1).Wait());
  job.trainer(1).Signal(SIGUSR1);
  EXPECT_TRUE(job.trainer(1).Prints("untouched"));
}

INSTANTIATE_TEST_SUITE_P(, Freeze, testing::Values("shm", "tcp", "tcp_tls", "grpc"),
                         [](const auto& info) { return info.param; });

class Partition : public NetworkTest {
 protected:
  // Returns once every rank has ended with an error.
  void Cut(const std::vector<std::pair<int, int>>& directions, const std::string& transport) {
    const SettingTexts settings = OverLink(transport, kQuickVerdicts);
    network_.emplace(3);
    job_.emplace(ClusterOptions{3, Hosting::kEmbedded, settings, &*network_});
    job_->Start(kTraining);
    ASSERT_TRUE(job_->AllPrint("under way"));
    for (const auto& [from, to] : directions) network_->Drop(from, to);
    EXPECT_TRUE(job_->AllPrint("failed: "));
    EXPECT_TRUE(job_->AllExit(1));
  }

  std::optional<Network> network_;
  std::optional<Cluster> job_;
};

TEST_F(Partition, OfOneHostBothWaysLosesIt) {
  Cut({{2, 0}, {2, 1}, {0, 2}, {1, 2}}, "tcp");
  EXPECT_TRUE(job_->OthersLose(2));
  EXPECT_TRUE(job_->trainer(2).Prints("failed: ABORTED"));
}

TEST_F(Partition, OfOneHostOneWayLosesIt) {
  Cut({{1, 0}, {1, 2}}, "grpc");
  EXPECT_TRUE(job_->OthersLose(1));
}

TEST_F(Partition, OfOneHostWithTlsLosesIt) {
  Cut({{2, 0}, {2, 1}, {0, 2}, {1, 2}}, "tcp_tls");
  EXPECT_TRUE(job_->OthersLose(2));
}

TEST_F(Partition, OfOnePairEndsEveryRankAndSparesTheThird) {
  Cut({{0, 1}, {1, 0}}, "tcp");
  for (int rank = 0; rank < 3; ++rank) EXPECT_TRUE(job_->trainer(rank).NeverPrinted("lost rank 2"));
}

}  // namespace
}  // namespace ringmend::test
