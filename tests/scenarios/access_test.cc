// Whom a running job lets in.
#include <unistd.h>

#include <csignal>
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
  Cluster job({.ranks = 1});
  job.StartDaemon(0);
  // The capability lets that user load a program and libraries from root's own folders.
  Process& other = job.StartTrainer(
      0, {"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--inh-caps=+dac_override",
          "--ambient-caps=+dac_override", Trainer(), "init"});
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

}  // namespace
}  // namespace ringmend::test
