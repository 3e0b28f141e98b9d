// Jobs on networks that drop packets, and on hosts that lack something.
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "collectives/base/fd.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

const Command kTwoSteps = {"init", "allreduce", "pause", "allreduce"};

void Resume(Cluster& job) {
  for (int rank = 0; rank < job.size(); ++rank) job.trainer(rank).Signal(SIGUSR1);
}

int CountOf(const std::string& text, const std::string& part) {
  return static_cast<int>(std::vector<std::string>(absl::StrSplit(text, part)).size()) - 1;
}

// A job for each kind of link between hosts, on the same two hosts.
class AllLinks : public NetworkTest {
 protected:
  void Start(const SettingTexts& common) {
    network_.emplace(2);
    for (const char* transport : {"tcp", "tcp_tls", "grpc"}) {
      const SettingTexts settings = OverLink(transport, common);
      jobs_.push_back(
          std::make_unique<Cluster>(ClusterOptions{2, Hosting::kEmbedded, settings, &*network_}));
      // A rank that fails stays, or its peer might see its exit before the broken link.
      jobs_.back()->Start(Command{"watch"} + kTwoSteps);
    }
    for (const auto& job : jobs_) ASSERT_TRUE(job->AllPrint("paused"));
  }

  std::optional<Network> network_;
  std::vector<std::unique_ptr<Cluster>> jobs_;
};

TEST_F(AllLinks, OutlastAnOutageOfThreeQuartersOfTheFailureTimeout) {
  ASSERT_NO_FATAL_FAILURE(Start({{"failure-timeout", "3s"}}));
  network_->DropEverythingFor(absl::Milliseconds(2300));
  for (const auto& job : jobs_) Resume(*job);
  for (const auto& job : jobs_) EXPECT_TRUE(job->Finishes());
}

TEST_F(AllLinks, AreKeptAliveAndNamedIfAFirewallDropsThem) {
  ASSERT_NO_FATAL_FAILURE(Start(kQuickVerdicts));
  for (const int host : {0, 1}) {
    EXPECT_TRUE(Eventually([&] {
      Process sockets("ss", network_->On(host) + Command{"ss", "--tcp", "--numeric", "--options"});
      return sockets.Wait() == 0 && CountOf(sockets.Output(), "keepalive") >= 3;
    }));
  }
  network_->DropOpenConnectionsOf(0);  // Probes go on over new ones.
  for (const auto& job : jobs_) Resume(*job);
  for (const auto& job : jobs_) EXPECT_TRUE(job->AllPrint("cannot exchange data with it"));
}

using MatchLink = NetworkTest;

TEST_F(MatchLink, IsNamedIfAFirewallDropsIt) {
  const Network network(2);
  Cluster job({2, Hosting::kEmbedded, kQuickVerdicts, &network});
  job.Start({"init", "0: send to=1 times=3", "1: recv from=0 times=3", "pause", "0: send to=1",
             "1: recv from=0"});
  ASSERT_TRUE(job.AllPrint("paused"));
  network.DropOpenConnectionsOf(0);
  Resume(job);
  EXPECT_TRUE(job.trainer(0).Prints("rank 0 cannot exchange data with it"));
  EXPECT_TRUE(job.AllExit(1));
}

using Names = NetworkTest;

TEST_F(Names, ThatOnlyNssKnowsResolve) {
  const Network network(2);
  const TempDir dir;
  WriteFile(dir / "nsswitch.conf", "hosts: files ringmend\n");
  const Command wrapper = WithMounts("mount --bind " + dir / "nsswitch.conf /etc/nsswitch.conf") +
                          Command{"env", "LD_LIBRARY_PATH=" RINGMEND_NSS_FOLDER};
  Cluster job({.ranks = 2,
               .hosting = Hosting::kEmbedded,
               .settings = {{"transport", "grpc"}, {"join-timeout", "20s"}},
               .network = &network,
               .host_of = [](int rank) { return absl::StrCat("nss", rank, ".test"); },
               .wrapper = wrapper});
  job.Start(kTwoSteps);
  ASSERT_TRUE(job.AllPrint("paused"));
  const Command status = network.On(0) + wrapper + Command{Cli(), "status", job.AddressOf(1)};
  EXPECT_TRUE(Process("status", status, job.VariablesOf(0)).Exits(0));
  Resume(job);
  EXPECT_TRUE(job.Finishes());
}

using SharedMemory = NetworkTest;

TEST_F(SharedMemory, IsNotUsedWithoutABootId) {
  Cluster job({.ranks = 2,
               .hosting = Hosting::kEmbedded,
               .wrapper = WithMounts("mount --bind /dev/null /proc/sys/kernel/random/boot_id")});
  job.Start({"init", "allreduce shape=100000"});
  EXPECT_TRUE(job.Finishes());
  EXPECT_EQ(CountOf(job.trainer(0).Output(), "boot_id; this worker will use tcp"), 1);
}

TEST_F(SharedMemory, IsLeftToTheOthersByARankThatCannotMakeIt) {
  Cluster job({.hosting = Hosting::kEmbedded});
  const Command script = {"init", "allreduce shape=10", "allreduce shape=100000", "allgather"};
  const Command small_files = {"sh", "-c", "trap '' XFSZ; ulimit -f 16; exec \"$@\"", "sh"};
  job.StartTrainer(1, small_files + Command{Trainer()} + script);
  for (const int rank : {0, 2, 3}) job.StartRank(rank, script);
  EXPECT_TRUE(job.Finishes());
  EXPECT_EQ(CountOf(job.trainer(1).Output(), "File too large; this worker will use tcp"), 1);
  EXPECT_TRUE(job.trainer(0).NeverPrinted("will use tcp"));
}

// With fewer than these, the dynamic loader may fail first.
TEST(Descriptors, TooFewToStartAreAnError) {
  for (const int limit : {5, 6, 7, 8, 9, 12}) {
    Cluster job({.ranks = 1,
                 .hosting = Hosting::kEmbedded,
                 .wrapper = {"prlimit", absl::StrCat("--nofile=", limit)}});
    job.Start({"init"});
    EXPECT_TRUE(job.AllPrint("Too many open files; raise ulimit -n")) << limit;
    EXPECT_TRUE(job.AllExit(1));
  }
}

TEST(Descriptors, AWorkerThatHadNoneAcceptsAgain) {
  Cluster job({.ranks = 1, .hosting = Hosting::kEmbedded});
  job.Start(kTwoSteps);
  ASSERT_TRUE(job.AllPrint("paused"));
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &usual), 0);
  const rlimit none{3, usual.rlim_max};
  ASSERT_EQ(prlimit(job.trainer(0).pid(), RLIMIT_NOFILE, &none, nullptr), 0);
  const Fd visitor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in address{AF_INET, htons(job.PortOf(0)), {htonl(INADDR_LOOPBACK)}};
  ASSERT_EQ(connect(visitor.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  ASSERT_TRUE(job.AllPrint("Too many open files"));
  ASSERT_EQ(prlimit(job.trainer(0).pid(), RLIMIT_NOFILE, &usual, nullptr), 0);
  EXPECT_TRUE(Succeeds({Cli(), "status", job.AddressOf(0)}));
  Resume(job);
  EXPECT_TRUE(job.Finishes());
}

// Sends HTTP/2 pings to a port of loopback, as gRPC's keepalive does, and reads each answer.
constexpr char kPinger[] = R"(
import socket, sys
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
frames = connection.makefile("rb")
SETTINGS, PING, GOAWAY = 4, 6, 7
def send(kind, body):
    connection.sendall(len(body).to_bytes(3, "big") + bytes([kind]) + bytes(5) + body)
connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
send(SETTINGS, b"")
for _ in range(10):
    send(PING, bytes(8))
    while True:
        header = frames.read(9)
        body = frames.read(int.from_bytes(header[:3], "big"))
        assert header[3] != GOAWAY, body
        if header[3] == PING and header[4] == 1:
            break
)";

TEST(KeepalivePings, DoNotEndAClientsConnection) {
  Cluster job({.ranks = 1});
  job.Start(kTwoSteps);
  ASSERT_TRUE(job.AllPrint("paused"));
  EXPECT_TRUE(Succeeds({"python3", "-c", kPinger, absl::StrCat(job.PortOf(0))}));
}

}  // namespace
}  // namespace ringmend::test
