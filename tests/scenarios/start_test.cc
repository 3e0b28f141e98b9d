// Jobs that start out of order, incompletely, twice, or on awkward hosts.
#include <gmock/gmock.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <csignal>

#include "absl/strings/str_cat.h"
#include "collectives/base/fd.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

const Command kOneStep = {"init", "allreduce"};

// The kernel accepts connections to it, and no one ever reads them.
template <typename Address>
Fd ListenInSilence(int family, const Address& address) {
  Fd listener(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  EXPECT_EQ(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  EXPECT_EQ(listen(listener.get(), SOMAXCONN), 0);
  return listener;
}

using Start = testing::TestWithParam<Hosting>;

TEST_P(Start, InReverseOrderWaitsAndSaysForWhom) {
  Cluster job({.hosting = GetParam()});
  for (const int rank : {3, 2, 1}) job.StartRank(rank, kOneStep);
  ASSERT_TRUE(job.worker(3).Prints("waiting for rank 0"));
  job.StartRank(0, kOneStep);
  EXPECT_TRUE(job.Finishes());
}

TEST_P(Start, NamesTheAbsentAtTheJoinTimeout) {
  Cluster job({.hosting = GetParam(), .settings = {{"join-timeout", "3s"}}});
  for (const int rank : {0, 1, 3}) job.StartRank(rank, kOneStep);
  EXPECT_TRUE(job.AllPrint("failed: DEADLINE_EXCEEDED [2]"));
  EXPECT_TRUE(job.AllPrint(job.AddressOf(2)));
  EXPECT_TRUE(job.AllExit(1));
}

TEST_P(Start, NamesAPeerThatAcceptsAndStaysSilent) {
  Cluster job({.ranks = 2, .hosting = GetParam(), .settings = {{"join-timeout", "2s"}}});
  const Fd silent = ListenInSilence(AF_INET, sockaddr_in{.sin_family = AF_INET,
                                                         .sin_port = htons(job.PortOf(1)),
                                                         .sin_addr = {htonl(INADDR_LOOPBACK)}});
  job.StartRank(0, kOneStep);
  EXPECT_TRUE(job.trainer(0).Prints("failed: DEADLINE_EXCEEDED [1]"));
  EXPECT_TRUE(job.trainer(0).Prints(job.AddressOf(1)));
}

INSTANTIATE_TEST_SUITE_P(, Start, kBothHostings, testing::PrintToStringParamName());

TEST(Daemon, RecallsAtTheJoinTimeoutWhyItRefusedTheAbsentRank) {
  Cluster job({.ranks = 2, .settings = {{"join-timeout", "6s"}, {"token", "a token"}}});
  ASSERT_TRUE(job.StartDaemon(0).Prints("waiting for rank 1"));
  EXPECT_TRUE(job.StartDaemon(1, {{"RINGMEND_TOKEN", "another"}}).Exits(1));
  EXPECT_TRUE(job.daemon(0).Exits(1));
  EXPECT_THAT(job.daemon(0).Output(),
              testing::ContainsRegex("did not join within[^\n]*was refused: [^\n]*token"));
}

TEST(Daemon, MayStartAfterItsTrainer) {
  Cluster job({.ranks = 1});
  ASSERT_TRUE(job.StartTrainer(0, {Trainer(), "say first", "init", "allreduce"}).Prints("first"));
  job.StartDaemon(0);
  EXPECT_TRUE(job.Finishes());
}

TEST(Daemon, ThatIsAbsentOrSilentIsNamed) {
  const TempDir dir;
  sockaddr_un address{.sun_family = AF_UNIX};
  (dir / "silent").copy(address.sun_path, sizeof address.sun_path - 1);
  const Fd silent = ListenInSilence(AF_UNIX, address);
  for (const std::string& path : {dir / "silent", dir / "absent"}) {
    Process trainer("trainer", {Trainer(), "init"},
                    {{"RINGMEND_WORKER", "unix:" + path}, {"RINGMEND_JOIN_TIMEOUT", "500ms"}});
    EXPECT_TRUE(trainer.Prints(path));
    EXPECT_TRUE(trainer.Exits(1));
  }
}

// A job is under way when a second daemon starts beside rank 1's.
class Duplicate : public testing::Test {
 protected:
  void SetUp() override {
    job_.Start({"init", "allreduce", "pause", "allreduce"});
    ASSERT_TRUE(job_.AllPrint("paused"));
  }
  void TearDown() override {
    for (int rank = 0; rank < job_.size(); ++rank) job_.trainer(rank).Signal(SIGUSR1);
    EXPECT_TRUE(job_.Finishes());
  }
  void ExpectRefusal(const Command& flags, const Command& texts) {
    Process second("second daemon", Command{Cli(), "worker"} + flags, job_.VariablesOf(1));
    EXPECT_TRUE(second.Exits(1));
    for (const std::string& text : texts) EXPECT_TRUE(second.Prints(text));
  }

  Cluster job_{{.ranks = 2}};
  const ReservedPort spare_port_ = ReservedPort::Take().value();
  const std::string spare_ = absl::StrCat("127.0.0.1:", spare_port_.number());
};

TEST_F(Duplicate, OnOnePortStops) { ExpectRefusal({}, {job_.AddressOf(1), "in use"}); }

TEST_F(Duplicate, OnOneSocketStops) {
  ExpectRefusal({"--rank", "0", "--peers", spare_, "--socket", job_.SocketOf(1)},
                {job_.SocketOf(1), "in use"});
}

TEST_F(Duplicate, OfOneRankStops) { ExpectRefusal({"--listen", spare_}, {"rank 1", "already"}); }

TEST_F(Duplicate, OfOneTrainerIsRefused) {
  Process second("second trainer", {Trainer(), "init"},
                 {{"RINGMEND_WORKER", "unix:" + job_.SocketOf(1)}});
  EXPECT_TRUE(second.Exits(1));
  EXPECT_TRUE(second.Prints("already"));
}

TEST(SocketFile, IsKeptWhileItsDaemonLivesAndReusedAfterwards) {
  const TempDir dir;
  const Command worker = {Cli(), "worker", "--socket", dir / "socket"};
  const Environment client = {{"RINGMEND_WORKER", "unix:" + dir / "socket"}};
  const Cluster one({.ranks = 1});
  const Cluster other({.ranks = 1});
  Process first("first daemon", worker, one.VariablesOf(0));
  Process trainer("trainer", {Trainer(), "init", "pause"}, client);
  ASSERT_TRUE(trainer.Prints("paused"));
  Process second("second daemon", worker, other.VariablesOf(0));
  EXPECT_TRUE(second.Prints("in use"));
  EXPECT_TRUE(second.Exits(1));

  first.Kill();
  Process third("third daemon", worker, other.VariablesOf(0));
  EXPECT_TRUE(Process("next trainer", Command{Trainer()} + kOneStep, client).Exits(0));
  EXPECT_TRUE(third.Exits(0));
}

// These run in a network of their own, so no name that they look up leaves the machine.
class Host : public NetworkTest {
 protected:
  Command WithHostsFile(const std::string& text) {
    WriteFile(dir_ / "hosts", text);
    return WithMounts("mount --bind " + dir_ / "hosts" + " /etc/hosts");
  }

  const TempDir dir_;
};

TEST_F(Host, MayHaveANameThatResolvesLate) {
  const Network network(2);
  Cluster job({.ranks = 2,
               .hosting = Hosting::kEmbedded,
               .network = &network,
               .host_of = [](int rank) { return rank == 1 ? "late.test" : Network::AddressOf(0); },
               .wrapper = WithHostsFile("")});
  job.Start(kOneStep);
  ASSERT_TRUE(job.worker(0).Prints("waiting for rank 1"));
  WriteFile(dir_ / "hosts", Network::AddressOf(1) + " late.test\n");
  EXPECT_TRUE(job.Finishes());
}

TEST_F(Host, WhoseOwnNameIsLoopbackIsToldTheFix) {
  const Network network(2);
  Cluster job({.ranks = 2,
               .hosting = Hosting::kEmbedded,
               .network = &network,
               .host_of = [](int rank) { return rank == 0 ? "alpha" : Network::AddressOf(1); },
               .wrapper = WithHostsFile("127.0.1.1 alpha\n")});
  job.StartRank(0, kOneStep);
  for (const char* text : {"alpha", "127.0.1.1", "/etc/hosts"}) {
    EXPECT_TRUE(job.trainer(0).Prints(text));
  }
  EXPECT_TRUE(job.trainer(0).Exits(1));
}

TEST_F(Host, MayMixIPv4AndIPv6) {
  const Network network(1);
  for (const char* transport : {"tcp", "tcp_tls", "grpc"}) {
    Cluster job({.hosting = Hosting::kMixed,
                 .settings = OverLink(transport),
                 .network = &network,
                 .placement = {0, 0, 0, 0},
                 .host_of = [](int rank) { return rank < 2 ? "127.0.0.1" : "[::1]"; }});
    job.Start({"init", "allreduce shape=100000"});
    EXPECT_TRUE(job.Finishes()) << transport;
  }
}

TEST_F(Host, NeedsNoRoomInDevShm) {
  for (const char* mount : {"mount -t tmpfs -o size=64m tmpfs /dev/shm",
                            "mount -t tmpfs -o size=4k tmpfs /dev/shm; echo > /dev/shm/full"}) {
    Process job("job",
                WithMounts(mount) + Command{Cli(), "run", "-n", "2", "--transport", "shm", "--",
                                            Trainer(), "init", "0: allreduce shape=32000000",
                                            "1: allreduce shape=32000000 shared"});
    EXPECT_TRUE(job.Exits(0)) << mount;
  }
}

}  // namespace
}  // namespace ringmend::test
