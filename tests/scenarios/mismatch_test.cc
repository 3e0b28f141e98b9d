// Ranks that disagree.
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

struct Difference {
  std::string usual_call;
  std::string odd_call;
  std::string usual_text;  // What the error must show of each.
  std::string odd_text;
};

using Mismatch = testing::TestWithParam<Hosting>;

TEST_P(Mismatch, ShowsBothVersionsOnEveryRank) {
  const std::vector<Difference> differences = {
      {"allreduce shape=100", "allreduce shape=200", "float32[100]", "float32[200]"},
      {"allreduce shape=2,3", "allreduce shape=3,2", "[2,3]", "[3,2]"},
      {"allreduce shape=0", "allreduce shape=3000000", "[0]", "[3000000]"},
      {"allreduce", "allreduce dtype=int32", "float32", "int32"},
      {"allreduce op=min", "allreduce op=max", "min", "max"},
      {"broadcast root=0", "broadcast root=1", "root=0", "root=1"},
      {"gather", "reduce", "gather(", "reduce("},
      {"barrier", "allreduce shape=0", "barrier", "[0]"},
  };
  int odd = 0;
  for (const Difference& difference : differences) {
    SCOPED_TRACE(difference.odd_call);
    odd = (odd + 1) % 4;
    Cluster job({.hosting = GetParam()});
    for (int rank = 0; rank < job.size(); ++rank) {
      job.StartRank(rank, {"init", rank == odd ? difference.odd_call : difference.usual_call});
    }
    ASSERT_TRUE(job.AllPrint("failed: FAILED_PRECONDITION"));
    EXPECT_TRUE(job.AllPrint(difference.usual_text));
    EXPECT_TRUE(job.AllPrint(difference.odd_text));
    EXPECT_TRUE(job.AllPrint("later: FAILED_PRECONDITION"));
    EXPECT_TRUE(job.AllPrint("input intact"));
  }
}

TEST_P(Mismatch, OfAMessageFailsBothEnds) {
  Cluster job({.ranks = 2, .hosting = GetParam()});
  job.Start({"init", "0: send to=1 shape=100", "1: recv from=0 shape=200"});
  EXPECT_TRUE(job.AllPrint("failed: FAILED_PRECONDITION"));
  EXPECT_TRUE(job.AllPrint("float32[100]"));
  EXPECT_TRUE(job.AllPrint("float32[200]"));
}

TEST_P(Mismatch, OfASettingFailsTheJoinEverywhere) {
  Cluster job({.ranks = 2, .hosting = GetParam(), .settings = {{"transport", "tcp"}}});
  job.StartRank(0, {"init"});
  const Environment odd = {{"RINGMEND_TRANSPORT", "grpc"}};
  if (job.HasDaemon(1)) job.StartDaemon(1, odd);
  job.StartTrainer(1, {Trainer(), "init"}, odd);
  for (const int rank : {0, 1}) {
    for (const char* text : {"transport", "tcp", "grpc"})
      EXPECT_TRUE(job.worker(rank).Prints(text));
  }
}

INSTANTIATE_TEST_SUITE_P(, Mismatch, kBothHostings, testing::PrintToStringParamName());

TEST(Contradiction, OfItsDaemonFailsATrainer) {
  Cluster job({.ranks = 1, .settings = {{"failure-timeout", "7s"}}});
  job.StartDaemon(0);
  Process& trainer = job.StartTrainer(0, {Trainer(), "init"}, {{"RINGMEND_FAILURE_TIMEOUT", "9s"}});
  for (const char* text : {"failed: FAILED_PRECONDITION", "failure-timeout", "7s", "9s"}) {
    EXPECT_TRUE(trainer.Prints(text));
  }
}

}  // namespace
}  // namespace ringmend::test
