// `ringmend run`, and the executable's flags.
#include <csignal>
#include <filesystem>
#include <random>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

// A launcher, all of whose descendants can be found.
class Launcher : public Process {
 public:
  explicit Launcher(const Command& arguments, const Command& wrapper = {},
                    const std::string& mark = UniqueName())
      : Process("launcher", wrapper + Command{Cli(), "run"} + arguments, {{"JOB_MARK", mark}}),
        mark_(mark) {}

  std::vector<pid_t> Processes() const { return ProcessesWith("JOB_MARK", mark_); }
  bool LeavesNoProcess() const {
    return Eventually([this] { return Processes().empty(); });
  }
  // Signals the process whose file /proc/PID/`file` has `text` in it.
  void SignalOne(const std::string& file, const std::string& text, int signal) const {
    for (const pid_t pid : Processes()) {
      if (absl::StrContains(ReadFile(absl::StrCat("/proc/", pid, "/", file)), text)) {
        ASSERT_EQ(kill(pid, signal), 0);
        return;
      }
    }
    FAIL() << "no process has " << text;
  }
  testing::AssertionResult EndsWith(const std::string& line, int code) {
    if (testing::AssertionResult exits = Exits(code); !exits) return exits;
    if (absl::EndsWith(Output(), "ringmend run: " + line + "\n"))
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the last line is not \"" << line << "\"";
  }

 private:
  const std::string mark_;
};

Command Shell(int ranks, const std::string& script) {
  return {"-n", absl::StrCat(ranks), "--embedded", "--", "sh", "-c", script};
}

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

TEST(Run, NamesACommandThatDoesNotExist) {
  Launcher job({"-n", "2", "--", "./no-such-trainer"});
  EXPECT_TRUE(job.Exits(127));
  EXPECT_TRUE(job.Prints("cannot run './no-such-trainer'"));
  EXPECT_TRUE(job.LeavesNoProcess());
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
