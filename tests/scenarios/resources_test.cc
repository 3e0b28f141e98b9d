// Workers that run short of memory or descriptors, or whose output is blocked.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "collectives/base/fd.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

void Limit(const Process& process, __rlimit_resource resource, rlim_t value) {
  const rlimit limit{value, value};
  ASSERT_EQ(prlimit(process.pid(), resource, &limit, nullptr), 0);
}

// Leaves `process` room for small allocations, but not for a thread's stack or a staging buffer.
void LimitMemory(const Process& process) {
  const rlim_t pages = std::stoull(ReadFile(absl::StrCat("/proc/", process.pid(), "/statm")));
  Limit(process, RLIMIT_AS, pages * getpagesize() + (4 << 20));
}

int OpenFiles(const Process& process) {
  const std::filesystem::directory_iterator files(absl::StrCat("/proc/", process.pid(), "/fd"));
  return static_cast<int>(std::distance(begin(files), end(files)));
}

using Memory = testing::TestWithParam<Hosting>;

TEST_P(Memory, ARankThatCannotStartAThreadSaysSoAndLeaves) {
  Cluster job({.ranks = 2, .hosting = GetParam(), .settings = kNoVerdictOnSilence});
  job.Start({"init", "1: pause", "allreduce"});  // The trainer's calls are asynchronous.
  ASSERT_TRUE(job.trainer(1).Prints("paused"));
  LimitMemory(job.trainer(1));
  job.trainer(1).Signal(SIGUSR1);
  EXPECT_TRUE(job.trainer(1).Prints("failed: RESOURCE_EXHAUSTED [] it cannot start a thread"));
  EXPECT_TRUE(job.trainer(1).Exits(1));
  EXPECT_TRUE(job.OthersLose(1));
  EXPECT_TRUE(job.trainer(0).Prints("for lack of memory"));
}

TEST(StagingMemory, ARankWithoutRoomForAStridedCallSaysSoAndLeaves) {
  Cluster job({.ranks = 2, .hosting = Hosting::kEmbedded, .settings = kNoVerdictOnSilence});
  // With one arena, the allocator has no address space in reserve for other threads.
  for (const int rank : {0, 1}) {
    job.StartTrainer(
        rank,
        {Trainer(), "init", "barrier", "1: pause", "broadcast shape=50000 strided", "barrier"},
        {{"MALLOC_ARENA_MAX", "1"}});
  }
  ASSERT_TRUE(job.trainer(1).Prints("paused"));
  LimitMemory(job.trainer(1));
  job.trainer(1).Signal(SIGUSR1);
  EXPECT_TRUE(job.trainer(1).Prints("failed: RESOURCE_EXHAUSTED [] it is out of memory"));
  EXPECT_TRUE(job.trainer(1).Exits(1));
  EXPECT_TRUE(job.OthersLose(1));
  EXPECT_TRUE(job.trainer(0).Prints("it is out of memory"));
}

INSTANTIATE_TEST_SUITE_P(, Memory, kBothHostings, testing::PrintToStringParamName());

TEST(Descriptors, ARankThatCannotAcceptALinkSaysSoAndLeaves) {
  for (const char* transport : {"shm", "tcp"}) {
    Cluster job({2, Hosting::kEmbedded, {{"transport", transport}, {"failure-timeout", "10m"}}});
    job.Start({"init", "subgroup ranks=0,1", "pause", "allreduce sub"});
    ASSERT_TRUE(job.AllPrint("paused"));
    Limit(job.trainer(1), RLIMIT_NOFILE, 8);  // The lowest free descriptor is far above this.
    for (const int rank : {0, 1}) job.trainer(rank).Signal(SIGUSR1);
    EXPECT_TRUE(job.OthersLose(1)) << transport;
    EXPECT_TRUE(job.AllPrint("cannot accept a link: Too many open files")) << transport;
  }
}

TEST(Descriptors, LinksForASubgroupThatWasClosedUnusedAreClosed) {
  Cluster job({.ranks = 2, .hosting = Hosting::kEmbedded});
  Command script = {"init", "barrier", "1: pause"};
  for (int round = 0; round < 40; ++round) {
    script = script + Command{"subgroup ranks=0,1", "0: barrier sub async", "barrier"};
  }
  job.Start(script + Command{"1: subgroup ranks=1", "1: pause"});
  ASSERT_TRUE(job.trainer(1).Prints("paused"));
  const int before = OpenFiles(job.trainer(1));
  job.trainer(1).Signal(SIGUSR1);
  ASSERT_TRUE(job.trainer(1).Prints("paused", 2));
  EXPECT_LT(OpenFiles(job.trainer(1)), before + 10);
}

int Threads(const Process& process) {
  const std::filesystem::directory_iterator tasks(absl::StrCat("/proc/", process.pid(), "/task"));
  return static_cast<int>(std::distance(begin(tasks), end(tasks)));
}

using PendingTransfers = testing::TestWithParam<Hosting>;

TEST_P(PendingTransfers, TakeNoThreadEach) {
  Cluster job({.ranks = 2, .hosting = GetParam()});
  Command script = {"init", "barrier", "pause"};
  for (int tag = 0; tag < 256; ++tag)
    script.push_back(absl::StrCat("0: send to=1 async tag=", tag));
  script.push_back("pause");
  for (int tag = 255; tag >= 0; --tag)
    script.push_back(absl::StrCat("1: recv from=0 async tag=", tag));
  job.Start(script + Command{"wait", "pause"});
  ASSERT_TRUE(job.AllPrint("paused"));
  const int before = Threads(job.trainer(0)) + Threads(job.worker(0));
  for (const int pauses : {2, 3}) {
    for (const int rank : {0, 1}) job.trainer(rank).Signal(SIGUSR1);
    for (const int rank : {0, 1}) ASSERT_TRUE(job.trainer(rank).Prints("paused", pauses));
    for (const int rank : {0, 1})
      EXPECT_LT(Threads(job.trainer(rank)) + Threads(job.worker(rank)), before + 64);
  }
}

INSTANTIATE_TEST_SUITE_P(, PendingTransfers, kBothHostings, testing::PrintToStringParamName());

TEST(Output, AFullPipeOnStandardErrorBlocksNoRank) {
  const TempDir dir;
  const std::string fifo = dir / "fifo";
  ASSERT_EQ(mkfifo(fifo.c_str(), S_IRUSR | S_IWUSR), 0);
  const Fd pipe(open(fifo.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
  const std::string page(4096, 'x');
  while (write(pipe.get(), page.data(), page.size()) > 0) continue;
  for (const std::string mode : {"abort", "continue"}) {
    Cluster job({3, Hosting::kEmbedded, {{"on-failure", mode}}});
    const Command script = {"init", "2: pause", "allreduce times=3"};
    for (const int rank : {0, 2}) job.StartRank(rank, script);
    job.StartTrainer(1, Command{"sh", "-c", R"(exec "$@" 2>"$0")", fifo, Trainer()} + script);
    ASSERT_TRUE(job.AllPrint("done: init"));
    job.trainer(2).Kill();
    EXPECT_TRUE(mode == "abort" ? job.OthersLose(2) : job.AllExit(0, /*except=*/2)) << mode;
  }
}

}  // namespace
}  // namespace ringmend::test
