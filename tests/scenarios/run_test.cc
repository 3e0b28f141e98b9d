// `ringmend run`, and the executable's flags.
#include <gmock/gmock.h>

#include <csignal>
#include <filesystem>
#include <random>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/scenarios/launcher.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

TEST(Flags, VersionAndHelp) {
  Process version("version", {Cli(), "--version"});
  EXPECT_TRUE(version.Exits(0));
  EXPECT_TRUE(absl::StartsWith(version.Output(), "ringmend 0."));
  for (const std::string command : {"run", "worker"}) {
    Process help("help", {Cli(), command, "--help"});
    EXPECT_TRUE(help.Exits(0));
    EXPECT_TRUE(help.Prints("--failure-timeout"));
    EXPECT_TRUE(help.Prints("Examples:\n  ringmend " + command));
  }
}

TEST(Flags, ABadOneIsNamedAndNothingStarts) {
  const Cluster alone({.ranks = 1});
  const std::vector<std::pair<Command, std::string>> mistakes = {
      {{"run", "--", "echo", "started"}, "-n is required"},
      {{"run", "-n", "0", "--", "echo", "started"}, "-n"},
      {{"run", "-n", "2"}, "give the command after --"},
      {{"run", "-n", "2", "echo", "-n"}, "give the command after --"},
      {{"run", "-n", "2", "--transport", "pigeon", "--", "echo", "started"}, "pigeon"},
      {{"run", "-n", "2", "--timeout", "soon", "--", "echo", "started"}, "soon"},
      {{"run", "-n", "2", "--colour", "--", "echo", "started"}, "--colour"},
      {{"run", "-n", "2", "--grace-period", "30", "--", "echo", "started"}, "with a unit"},
      {{"run", "-n", "2", "--node-rank", "1", "--", "echo", "started"}, "need --nnodes"},
      {{"run", "-n", "2", "--nnodes", "2", "--", "echo", "started"}, "rank is not known"},
      {{"worker", "--rank", "2", "--peers", alone.AddressOf(0)}, "rank"},
      {{"worker", "--token", "secret"}, "--token"},
      {{"walk"}, "walk"},
  };
  for (const auto& [arguments, complaint] : mistakes) {
    Process process("ringmend", Command{Cli()} + arguments);
    EXPECT_TRUE(process.Exits(2));
    EXPECT_TRUE(process.Prints(complaint));
    EXPECT_TRUE(process.NeverPrinted("] started"));
  }
}

TEST(Run, GivesEachRankTorchrunsVariables) {
  Launcher job(Shell(3, "echo $RINGMEND_RANK $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR"));
  EXPECT_TRUE(job.Exits(0));
  for (const char* line : {"[0] 0 0 0 3 127.0.0.1\n", "[2] 2 2 2 3 127.0.0.1\n"}) {
    EXPECT_TRUE(job.Prints(line));
  }
}

TEST(Run, PassesArgumentsAsTheyAre) {
  Launcher job({"-n", "1", "--embedded", "--", "printf", "<%s>", "a b", "", "$HOME;", "[1,2]", "--",
                "worker", "--help"});
  EXPECT_TRUE(job.Exits(0));
  EXPECT_EQ(job.Output(), "[0] <a b><><$HOME;><[1,2]><--><worker><--help>\n");
}

TEST(Run, LosesNoLineAndKeepsTheOrderOfEachRanks) {
  Launcher job(Shell(3, "seq 20000; printf unfinished"));
  ASSERT_TRUE(job.Exits(0));
  std::istringstream lines(job.Output());
  std::map<std::string, std::string> by_rank;
  for (std::string line; std::getline(lines, line);) by_rank[line.substr(0, 4)] += line.substr(4);
  std::string expected;
  for (int number = 1; number <= 20000; ++number) absl::StrAppend(&expected, number);
  EXPECT_EQ(by_rank.size(), 3);
  for (const char* prefix : {"[0] ", "[1] ", "[2] "}) {
    EXPECT_TRUE(by_rank[prefix] == expected + "unfinished") << prefix;
  }
}

TEST(Run, KeepsTheStreamsApartAndGivesInputToRankZero) {
  Launcher job(Shell(2, "cat; echo noise >&2"),
               {"sh", "-c", R"(echo hi | "$@" 2>/dev/null)", "sh"});
  EXPECT_TRUE(job.Exits(0));
  EXPECT_EQ(job.Output(), "[0] hi\n");
}

TEST(Run, WarnsOnceThatOutputIsDropped) {
  Launcher job(Shell(2, "seq 3"), {"sh", "-c", R"("$@" >/dev/full)", "sh"});
  EXPECT_TRUE(job.Exits(0));
  EXPECT_EQ(job.Output(),
            "ringmend run: warning: standard output is being dropped: No space left on device\n");
}

TEST(Run, NamesACommandThatDoesNotExist) {
  Launcher job({"-n", "2", "--", "./no-such-trainer"});
  EXPECT_TRUE(job.Exits(127));
  EXPECT_TRUE(job.Prints("cannot run './no-such-trainer'"));
  EXPECT_TRUE(job.LeavesNoProcess());
}

// At each limit, another step of the start lacks its descriptor.
TEST(Run, SaysThatItHasTooFewDescriptorsForItsProcesses) {
  for (int limit = 12; limit < 28; ++limit) {
    Launcher job({"-n", "8", "--embedded", "--", "sleep", "60"},
                 {"prlimit", "--nofile=" + std::to_string(limit)});
    EXPECT_TRUE(job.Prints("Too many open files")) << limit;
  }
}

TEST(Run, EndsWhenNoTrainerEverUsesItsDaemon) {
  Launcher job({"-n", "2", "--", "true"});
  EXPECT_TRUE(job.Exits(0));
  EXPECT_EQ(job.Output(), "");
}

TEST(Run, StopsRanksThatDoNotNoticeAFailure) {
  Launcher job(Shell(3, "[ $RANK = 1 ] && exit 7; exec sleep 600"));
  EXPECT_TRUE(job.EndsWith("rank 1 failed first: its trainer exited with code 7", 7));
  EXPECT_TRUE(job.LeavesNoProcess());
}

TEST(Run, ForwardsSignals) {
  Launcher job(Shell(2,
                     "trap 'echo noted' USR1; trap 'echo saved; exit 0' TERM; echo ready; "
                     "while :; do sleep 0.05; done"));
  ASSERT_TRUE(job.Prints("ready", 2));
  job.Signal(SIGUSR1);
  EXPECT_TRUE(job.Prints("noted", 2));
  job.Signal(SIGTERM);
  EXPECT_TRUE(job.Prints("saved", 2));
  EXPECT_TRUE(job.Exits(0));
}

TEST(Run, KillsStubbornTrainersOnASecondInterrupt) {
  Launcher job(Shell(2, "trap '' INT; echo ready; exec sleep 600"));
  ASSERT_TRUE(job.Prints("ready", 2));
  job.Signal(SIGINT);
  ASSERT_TRUE(job.Prints("sending SIGINT"));
  absl::SleepFor(absl::Milliseconds(600));
  job.Signal(SIGINT);
  EXPECT_EQ(job.Wait(absl::Seconds(25)), 128 + SIGINT);
}

TEST(Run, KillsStubbornTrainersAfterTheGracePeriod) {
  Launcher job(Command{"--grace-period", "100ms"} +
               Shell(2, "trap '' TERM; echo ready; exec sleep 600"));
  ASSERT_TRUE(job.Prints("ready", 2));
  job.Signal(SIGTERM);
  EXPECT_EQ(job.Wait(absl::Seconds(25)), 128 + SIGTERM);
}

TEST(Run, KeepsDaemonsServingWhenEveryProcessIsSignalled) {
  // The sleep is longer than a daemon waits for the launcher's notice.
  Launcher job({"-n", "2", "--", "sh", "-c", R"(trap '' TERM; exec "$@")", "sh", Trainer(), "init",
                "pause", "sleep for=2200ms", "allreduce"});
  ASSERT_TRUE(job.Prints("paused", 2));
  for (const int signal : {SIGTERM, SIGUSR1}) {
    for (const pid_t pid : job.Processes()) kill(pid, signal);
  }
  EXPECT_TRUE(job.Exits(0));
  EXPECT_TRUE(job.Prints("done: allreduce", 2));
}

TEST(Run, LetsADaemonLeaveThatAloneGetsSigterm) {
  Launcher job({"-n", "2", "--", Trainer(), "init", "allreduce forever"});
  ASSERT_TRUE(job.Prints("under way", 2));
  job.SignalOne("cmdline", std::string("--rank") + '\0' + "1", SIGTERM);
  EXPECT_TRUE(job.Prints("its daemon got SIGTERM"));
  EXPECT_TRUE(job.Exits(1));
}

TEST(Run, LeavesNoGrandchildWhicheverOfItsProcessesIsKilled) {
  for (const bool supervisor : {false, true}) {
    Launcher job(Shell(2, "setsid sleep 600 & echo ready; sleep 600"));
    ASSERT_TRUE(job.Prints("ready", 2));
    supervisor ? job.SignalOne("comm", "job-supervisor", SIGKILL) : job.Signal(SIGKILL);
    EXPECT_TRUE(job.LeavesNoProcess());
  }
}

TEST(Run, NamesADaemonThatWasKilled) {
  Launcher job({"-n", "3", "--", Trainer(), "init", "allreduce forever"});
  ASSERT_TRUE(job.Prints("under way", 3));
  job.SignalOne("cmdline", std::string("--rank") + '\0' + "1", SIGKILL);
  EXPECT_TRUE(job.EndsWith("rank 1 failed first: its daemon was killed by SIGKILL", 137));
}

class RunJob : public testing::TestWithParam<Hosting> {
 protected:
  static Command Script(const Command& steps, const Command& flags = {}) {
    const Command hosting = GetParam() == Hosting::kEmbedded ? Command{"--embedded"} : Command();
    return Command{"-n", "3"} + hosting + flags + Command{"--", Trainer()} + steps;
  }
};

TEST_P(RunJob, ThatSucceedsPrintsOnlyWhatItsTrainersDo) {
  Launcher job(Script({"init", "allreduce"}));
  EXPECT_TRUE(job.Exits(0));
  EXPECT_TRUE(job.Prints("] done: allreduce\n", 3));
  EXPECT_TRUE(job.NeverPrinted("ringmend run"));
  EXPECT_TRUE(job.NeverPrinted("lost"));
  EXPECT_TRUE(job.Processes().empty());
}

TEST_P(RunJob, NamesTheRankThatCrashedAndTakesItsCode) {
  Launcher job(Script({"init", "allreduce", "2: exit code=9", "allreduce"}));
  EXPECT_TRUE(job.EndsWith("rank 2 failed first: its trainer exited with code 9", 9));
}

TEST_P(RunJob, NamesTheRankThatLeftFirstThoughItExitsLast) {
  Launcher job(Script({"init", "1: abort", "1: sleep for=1s", "1: exit code=9", "allreduce"}));
  EXPECT_TRUE(job.EndsWith("rank 1 failed first: its trainer exited with code 9", 9));
}

TEST_P(RunJob, NamesTheRankThatFinishedEarly) {
  Launcher job(Script({"init", "0,1: allreduce"}));
  EXPECT_TRUE(job.EndsWith("rank 2 failed first: its trainer ended while others needed it", 1));
}

TEST_P(RunJob, NamesTheRankThatNeverCalled) {
  Launcher job(Script({"init", "1: pause", "allreduce timeout=1s"}));
  EXPECT_TRUE(job.EndsWith("rank 1 failed first: the others gave up waiting for it", 1));
}

TEST_P(RunJob, NamesTheRankThatFroze) {
  Launcher job(Script({"init", "allreduce forever"}, {"--failure-timeout", "1s"}));
  ASSERT_TRUE(job.Prints("under way", 3));
  job.SignalOne("environ", "LOCAL_RANK=1", SIGSTOP);
  EXPECT_TRUE(job.EndsWith("rank 1 failed first: its trainer froze", 1));
  EXPECT_TRUE(job.LeavesNoProcess());
}

TEST_P(RunJob, NamesTheRankThatEndedWithoutJoining) {
  Launcher job(Script({"1: exit", "init", "allreduce"}));
  EXPECT_TRUE(job.Exits(1));
  EXPECT_TRUE(job.Prints("ringmend run: rank 1 failed first"));
  EXPECT_TRUE(job.EndsWith("rank 1 failed first: its trainer ended without joining the job", 1));
  EXPECT_TRUE(job.NeverPrinted("its daemon got SIGTERM"));
}

TEST_P(RunJob, EndsWithTheMismatchAndReplacesNoRank) {
  for (const Command& flags : {Command{}, Command{"--on-failure", "continue", "--respawn", "5"}}) {
    Launcher job(Script({"init", "1: allreduce shape=7", "0,2: allreduce shape=8"}, flags));
    EXPECT_TRUE(job.Exits(1));
    EXPECT_THAT(job.Output(),
                testing::ContainsRegex("run: the job failed: [^\n]*\\[7\\][^\n]*\n$"));
    EXPECT_TRUE(job.NeverPrinted("replacing"));
  }
}

TEST_P(RunJob, EndsOnAnInterrupt) {
  Launcher job(Script({"init", "allreduce forever"}));
  ASSERT_TRUE(job.Prints("under way", 3));
  job.Signal(SIGINT);
  EXPECT_TRUE(job.EndsWith("stopped by SIGINT", 128 + SIGINT));
  EXPECT_TRUE(job.Processes().empty());
}

INSTANTIATE_TEST_SUITE_P(, RunJob, kBothHostings, testing::PrintToStringParamName());

using Sigkill = NetworkTest;

TEST_F(Sigkill, OfTwentyJobsLeavesNoProcessSocketOrFile) {
  const Network network(1);
  const TempDir dir;
  std::filesystem::create_directory(dir / "files");
  const Command wrapper = network.On(0) +
                          WithMounts("mount --bind " + dir / "files" + " /dev/shm") +
                          Command{"env", "TMPDIR=/dev/shm"};
  std::mt19937 random(20);
  for (int round = 0; round < 20; ++round) {
    Launcher job({"-n", "3", "--", Trainer(), "init", "allreduce shape=100000 shared forever"},
                 wrapper);
    // Half of the jobs die while they start. Half die all at once, and half by their launcher.
    if (round % 2 == 0) {
      ASSERT_TRUE(job.Prints("under way", 3));
    }
    absl::SleepFor(absl::Milliseconds(random() % 100));
    if (round % 4 < 2) {
      for (const pid_t pid : job.Processes()) kill(pid, SIGKILL);
    }
    job.Kill();
    ASSERT_TRUE(job.LeavesNoProcess()) << "round " << round;
  }
  EXPECT_TRUE(std::filesystem::is_empty(dir / "files"));
  EXPECT_TRUE(Eventually([&] {
    Process sockets("ss", network.On(0) + Command{"ss", "--no-header", "-lntux"});
    return sockets.Exits(0) && sockets.Output().empty();
  }));
}

}  // namespace
}  // namespace ringmend::test
