// What a running job lets in, and what it lets out. Each has a network of its own.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <list>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

constexpr char kToken[] = "the token of this job";

// Ranks 0 and 1 are on hosts 0 and 1, with a call pending. Host 2 is a stranger's.
class Access : public NetworkTest {
 protected:
  void SetUp() override {
    NetworkTest::SetUp();
    if (IsSkipped()) return;
    network_.emplace(3);
    job_.emplace(
        ClusterOptions{.ranks = 2, .settings = {{"token", kToken}}, .network = &*network_});
    job_->Start({"init", "say joined", "1: pause", "allreduce shape=100000 times=3"});
    ASSERT_TRUE(job_->AllPrint("joined"));
  }

  void TearDown() override {
    if (!job_) return;
    job_->trainer(1).Signal(SIGUSR1);
    EXPECT_TRUE(job_->Finishes());
    for (const int rank : {0, 1}) EXPECT_TRUE(job_->daemon(rank).NeverPrinted(kToken));
  }

  // HOST:PORT of every socket that listens on host 0.
  std::vector<std::string> Ports() {
    Process sockets("ss", network_->On(0) + Command{"ss", "--no-header", "-lnt"});
    EXPECT_TRUE(sockets.Exits(0));
    std::vector<std::string> ports;
    std::istringstream table(sockets.Output());
    for (std::string word, own; table >> word >> word >> word >> own >> word;) {
      ports.push_back(absl::StrReplaceAll(own, {{"[::ffff:", ""}, {"]", ""}}));
    }
    EXPECT_EQ(ports.size(), 2);  // gRPC's, and that of tcp links.
    return ports;
  }

  // A worker that takes whatever is at `address` for its rank 0.
  void ExpectRefusal(const std::string& address, Environment variables, const Command& texts) {
    variables.insert({{"RINGMEND_RANK", "1"},
                      {"RINGMEND_PEERS", address + "," + Network::AddressOf(2) + ":7400"}});
    Process stranger("stranger", network_->On(2) + Command{Trainer(), "init"}, variables);
    EXPECT_TRUE(stranger.Exits(1));
    for (const std::string& text : texts) EXPECT_TRUE(stranger.Prints(text));
    EXPECT_TRUE(stranger.NeverPrinted(kToken));
  }

  std::optional<Network> network_;
  std::optional<Cluster> job_;
};

TEST_F(Access, AWorkerListensOnItsOwnAddressAlone) {
  for (const std::string& port : Ports()) {
    EXPECT_TRUE(absl::StartsWith(port, Network::AddressOf(0) + ":")) << port;
  }
}

TEST_F(Access, AMissingOrWrongTokenIsRefused) {
  ExpectRefusal(job_->AddressOf(0), {{"RINGMEND_INSECURE", "true"}}, {"token is missing"});
  ExpectRefusal(job_->AddressOf(0), {{"RINGMEND_TOKEN", "another"}}, {"not this job's"});
  EXPECT_TRUE(job_->daemon(0).Prints("refused a worker", 2));
}

TEST_F(Access, AnotherJobsWorkerIsRefusedOnEachPortEvenWithTheToken) {
  for (const std::string& port : Ports()) {
    const bool is_grpc = port == job_->AddressOf(0);
    ExpectRefusal(port,
                  {{"RINGMEND_TOKEN", kToken}, {"RINGMEND_JOIN_TIMEOUT", is_grpc ? "1m" : "1s"}},
                  {port, is_grpc ? "refused this one" : "did not join"});
  }
}

TEST_F(Access, NonsenseOnEachPortEndsOnlyItsOwnConnection) {
  for (const std::string& port : Ports()) {
    // `cat` ends when the worker hangs up.
    const std::string path = "/dev/tcp/" + absl::StrReplaceAll(port, {{":", "/"}});
    Process sender("sender",
                   network_->On(2) + Command{"bash", "-c",
                                             "exec 3<>$0 || exit 1; head -c 1M /dev/zero >&3; "
                                             "cat <&3 >/dev/null; exit 0",
                                             path});
    EXPECT_TRUE(sender.Exits(0)) << port;
  }
}

TEST(Owner, AloneMayUseTheLocalSocket) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can start a process of another user";
  const TempDir dir;
  std::filesystem::copy_file(Trainer(), dir / "trainer");  // Where that user can reach it.
  Cluster job({.ranks = 1});
  job.StartDaemon(0);
  Process& other = job.StartTrainer(
      0, {"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", dir / "trainer", "init"});
  EXPECT_TRUE(other.Prints("only the user who started it"));
  EXPECT_TRUE(other.Exits(1));
  job.StartTrainer(0, {Trainer(), "init", "allreduce"});
  EXPECT_TRUE(job.Finishes());
}

TEST(Token, IsOnNoCommandLineAndInNoLog) {
  const std::string token = UniqueName();
  Process job("job",
              {Cli(), "run", "-n", "2", "--", Trainer(), "init", "pause", "1: abort", "barrier"},
              {{"RINGMEND_TOKEN", token}});
  ASSERT_TRUE(job.Prints("paused", 2));
  const std::vector<pid_t> processes = ProcessesWith("RINGMEND_TOKEN", token);
  EXPECT_EQ(processes.size(), 6);
  for (const pid_t pid : processes) {
    EXPECT_FALSE(absl::StrContains(ReadFile(absl::StrCat("/proc/", pid, "/cmdline")), token));
  }
  job.Signal(SIGUSR1);
  EXPECT_TRUE(job.Exits(1));
  EXPECT_TRUE(job.NeverPrinted(token));
}

// Three launchers on three hosts, the second of whose traffic is recorded.
class Capture : public NetworkTest {
 protected:
  // Whether the recording shows a run of one of the numbers that the trainers add, or of a sum.
  bool ShowsTensors(const Command& flags) {
    const Network network(3);
    Process capture("capture", network.On(1) + Command{Program("test_capture"), dir_ / "frames"});
    EXPECT_TRUE(capture.Prints("capturing"));
    std::list<Process> nodes;
    for (int node = 0; node < 3; ++node) {
      const Command run = {Cli(),          "run",
                           "-n",           "1",
                           "--nnodes",     "3",
                           "--node-rank",  absl::StrCat(node),
                           "--rendezvous", Network::AddressOf(0) + ":7400"};
      nodes.emplace_back(
          absl::StrCat("node ", node),
          network.On(node) + run + flags +
              Command{"--", Trainer(), "init", "allreduce shape=100", "allreduce shape=50000"});
    }
    for (Process& node : nodes) EXPECT_TRUE(node.Exits(0));
    EXPECT_TRUE(Eventually([&] { return std::filesystem::file_size(dir_ / "frames") > 200'000; }));
    const std::string frames = ReadFile(dir_ / "frames");
    return std::ranges::any_of(std::array{1.0F, 2.0F, 3.0F}, [&](float value) {
      const std::vector<float> run(4, value);
      return absl::StrContains(
          frames, {reinterpret_cast<const char*>(run.data()), run.size() * sizeof value});
    });
  }

  const TempDir dir_;
};

TEST_F(Capture, ShowsTensorsWithoutTlsAndNoneWithMutualTls) {
  EXPECT_TRUE(ShowsTensors({"--insecure"}));
  ASSERT_TRUE(Succeeds({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                        "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=job", "-addext",
                        "subjectAltName=IP:10.77.0.1,IP:10.77.0.2,IP:10.77.0.3", "-keyout",
                        dir_ / "key", "-out", dir_ / "cert"}));
  EXPECT_FALSE(ShowsTensors(
      {"--tls-cert", dir_ / "cert", "--tls-key", dir_ / "key", "--tls-ca", dir_ / "cert"}));
}

}  // namespace
}  // namespace ringmend::test
