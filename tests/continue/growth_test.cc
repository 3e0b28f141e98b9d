// Workers that join a running job, and one that leaves it on SIGTERM.
#include <gmock/gmock.h>

#include <regex>

#include "tests/continue/embedded_job.h"

namespace ringmend::test {
namespace {

using testing::HasSubstr;

using Growth = EmbeddedJob;

TEST_F(Growth, NewcomersGetTheLowestFreeRanksAFewAtATime) {
  Start({{"max-workers", "6"}}, 2);
  std::vector<std::optional<Group>> newcomers(4);
  Together({0, 1, 2, 3}, [&](int i) {
    newcomers[i] = Init({{"join", job_->AddressOf(i % 2)}}).value();
  });
  for (std::optional<Group>& newcomer : newcomers)
    groups_[newcomer.value().rank()] = std::move(newcomer);
  EXPECT_THAT(std::string(Init({{"join", job_->AddressOf(1)}}).status().message()),
              HasSubstr("the job has room for 0 more, not 1: its max-workers is 6"));
  Together({0, 1, 2, 3, 4, 5}, [&](int rank) {
    std::vector<int> state = {rank == 0 ? 7 : 0};
    EXPECT_TRUE(Eventually([&] {
      const int before = group(rank).size();
      EXPECT_TRUE(group(rank).Sync(state).ok());
      EXPECT_TRUE(rank > 1 || group(rank).size() < 2 * before);
      return group(rank).size() == 6;
    }));
    EXPECT_EQ(state[0], rank == 1 ? 0 : 7);
  });
}

TEST_F(Growth, IsRefusedWithItsCause) {
  const auto refusal = [](const Options& options) {
    return std::string(Init(options).status().message());
  };
  Start({{"on-failure", "abort"}}, 1);
  EXPECT_THAT(refusal({{"join", job_->AddressOf(0)}}), HasSubstr("runs with on-failure=abort"));
  EXPECT_THAT(refusal({{"join", job_->AddressOf(0)}, {"rank", "1"}}),
              HasSubstr("rank is set as well"));
  EXPECT_THAT(refusal({{"join", "nowhere"}}), HasSubstr("join: "));
  const auto alone = [&](const std::string& name, const std::string& value) {
    return refusal({{"rank", "0"},
                    {"peers", "127.0.0.1:1,127.0.0.1:2"},
                    {"on-failure", "continue"},
                    {name, value}});
  };
  EXPECT_THAT(alone("max-workers", "1"),
              HasSubstr("max-workers: 1 is not between the job's 2 and"));
  EXPECT_THAT(alone("domain-size", "3"), HasSubstr("2 workers do not make whole domains of 3"));
}

TEST(RunJoin, AddsAHostWithTheJobsSettingsAndToken) {
  Process first("first", {Cli(), "run", "-n", "2", "--on-failure", "continue", "--max-workers", "5",
                          "--failure-timeout", "10s", "--", RINGMEND_SURVIVOR});
  ASSERT_TRUE(first.Prints("step 3: 0,1"));
  std::smatch found;
  const std::string output = first.Output();
  ASSERT_TRUE(std::regex_search(output, found, std::regex("ringmend run --join (\\S+)")));
  const Command join = {Cli(), "run", "--join", found[1], "-n"};
  Process second("second", join + Command{"2", "--", RINGMEND_SURVIVOR});
  ASSERT_TRUE(second.Prints(": 0,1,2,3\n"));
  Process too_many("too many", join + Command{"2", "--", RINGMEND_SURVIVOR});
  EXPECT_TRUE(too_many.Prints("the job has room for 1 more, not 2"));
  EXPECT_TRUE(too_many.Exits(1));
  Process third("third", join + Command{"1", "--embedded", "--", RINGMEND_SURVIVOR});
  ASSERT_TRUE(third.Prints(": 0,1,2,3,4\n"));
  first.Signal(SIGUSR1);
  for (Process* launcher : {&first, &second, &third}) EXPECT_TRUE(launcher->Exits(0));
}

// A crash of rank 0 would cost a pair its quorum.
TEST(Sigterm, IsAnOrderlyLeaveForAnEmbeddedWorkerThatOptsIn) {
  Cluster job({2, Hosting::kEmbedded, Continuing({{"on-sigterm", "leave"}})});
  job.StartRank(0, {"init", "allreduce forever"});
  job.StartRank(1, {"init", "allreduce forever"});
  ASSERT_TRUE(job.AllPrint("under way"));
  job.trainer(0).Signal(SIGTERM);
  EXPECT_TRUE(job.trainer(0).Prints("this rank has left: it got SIGTERM"));
  EXPECT_TRUE(job.trainer(0).Exits(1));
  EXPECT_TRUE(job.trainer(1).Prints("going on without rank 0"));
}

}  // namespace
}  // namespace ringmend::test
