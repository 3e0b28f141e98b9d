// Jobs under other launchers and on several hosts. Each runs in a network of its own, so it can use
// fixed ports and made-up names.
#include "tests/support/cluster.h"

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <list>

#include "absl/strings/str_cat.h"

namespace ringmend::test {
namespace {

const Command kOneStep = {Trainer(), "init", "place", "allreduce shape=100000"};

// Three hosts, which know each other as n008, n009 and n010.
class Launchers : public NetworkTest {
 protected:
  void SetUp() override {
    NetworkTest::SetUp();
    if (IsSkipped()) return;
    network_.emplace(3);
    std::string hosts = "127.0.0.1 localhost\n127.0.1.1 myself\n";
    for (int host = 0; host < 3; ++host) {
      absl::StrAppend(&hosts, Network::AddressOf(host), " ", NameOf(host), "\n");
    }
    WriteFile(dir_ / "hosts", hosts);
  }

  static std::string NameOf(int host) {
    return absl::StrCat("n", absl::Dec(8 + host, absl::kZeroPad3));
  }

  Command On(int host) const {
    return network_->On(host) + WithMounts("mount --bind " + dir_ / "hosts" + " /etc/hosts") +
           Command{"unshare", "--uts", "sh", "-ec", "hostname $0; exec \"$@\"", NameOf(host)};
  }

  Process& Start(int host, const Command& command, Environment variables = {}) {
    variables.emplace("RINGMEND_TOKEN", "a token");
    return processes_.emplace_back(absl::StrCat("process ", processes_.size()), On(host) + command,
                                   variables);
  }

  // The processes were started in rank order.
  void ExpectOneJob() {
    int rank = 0;
    for (Process& process : processes_) {
      EXPECT_TRUE(process.Prints(absl::StrCat("rank ", rank++, " of ", processes_.size())));
      EXPECT_TRUE(process.Exits(0));
    }
  }

  void ExpectRefusal(const Environment& variables, const std::string& complaint) {
    Process& process = Start(0, kOneStep, variables);
    EXPECT_TRUE(process.Prints("failed: INVALID_ARGUMENT"));
    EXPECT_TRUE(process.Prints(complaint));
  }

  static Command Node(int node, int ranks, const Command& flags = {}) {
    return Command{Cli(),          "run",      "-n",          absl::StrCat(ranks),
                   "--nnodes",     "3",        "--node-rank", absl::StrCat(node),
                   "--rendezvous", "n008:7400"} +
           flags + Command{"--"};
  }

  const TempDir dir_;
  std::optional<Network> network_;
  std::list<Process> processes_;
};

Environment Slurm(int rank, int node) {
  return {{"SLURM_STEP_NODELIST", "n[008-010]"}, {"SLURM_STEP_TASKS_PER_NODE", "2,1(x2)"},
          {"SLURM_STEP_NUM_TASKS", "4"},         {"SLURM_JOB_ID", "4711"},
          {"SLURM_PROCID", absl::StrCat(rank)},  {"SLURM_NODEID", absl::StrCat(node)}};
}

Environment Torchrun(int rank, int size, const std::string& master = "n008") {
  return {{"RANK", absl::StrCat(rank)},
          {"WORLD_SIZE", absl::StrCat(size)},
          {"LOCAL_WORLD_SIZE", "1"},
          {"MASTER_ADDR", master},
          {"MASTER_PORT", "29500"}};
}

Environment TfConfig(const std::string& type, int index) {
  return {{"TF_CONFIG",
           absl::StrCat(R"({"cluster": {"worker": ["n009:2222", "n010:2222"], "chief": )",
                        R"(["n008:2222"], "evaluator": ["n008:2223"]}, "task": {"type": ")", type,
                        R"(", "index": )", index, "}}")}};
}

TEST_F(Launchers, SlurmsVariablesMakeAJob) {
  for (int rank = 0; rank < 4; ++rank) {
    const int node = std::max(rank - 1, 0);
    Start(node, kOneStep, Slurm(rank, node));
  }
  ExpectOneJob();
}

TEST_F(Launchers, TorchrunsVariablesMakeAJobAndOutrankSlurms) {
  for (int rank = 0; rank < 3; ++rank) {
    Environment variables = Torchrun(rank, 3);
    variables.merge(Slurm(0, 0));
    Start(rank, kOneStep, variables);
  }
  ExpectOneJob();
}

TEST_F(Launchers, DaemonsFindTheirPlaceTheSameWay) {
  std::list<Process> daemons;
  for (int rank = 0; rank < 2; ++rank) {
    Environment variables = Torchrun(rank, 2);
    variables["RINGMEND_TOKEN"] = "a token";
    daemons.emplace_back("daemon", On(rank) + Command{Cli(), "worker", "--socket", "@w"},
                         variables);
    Start(rank, kOneStep, {{"RINGMEND_WORKER", "unix:@w"}});
  }
  ExpectOneJob();
}

TEST_F(Launchers, TfConfigMakesAJobWhoseTasksAreNamed) {
  const Command training = {Trainer(), "init", "place", "allreduce forever"};
  Process& chief = Start(0, training, TfConfig("chief", 0));
  Start(1, training, TfConfig("worker", 0));
  Process& last = Start(2, training, TfConfig("worker", 1));
  ExpectRefusal(TfConfig("evaluator", 0), "TF_CONFIG: task.type is \"evaluator\"");
  EXPECT_TRUE(chief.Prints("rank 0 of 3"));
  ASSERT_TRUE(last.Prints("under way"));
  last.Kill();
  EXPECT_TRUE(chief.Prints("failed: UNAVAILABLE [2]"));
  EXPECT_TRUE(chief.Prints("/job:worker/task:1"));
}

TEST_F(Launchers, AHostFileAloneMakesAJobOfOneRankAHost) {
  WriteFile(dir_ / "cluster", "\xef\xbb\xbf# rack 1\r\nN010\r\n\r\nn008:7500\r\nn009 slots=1\r\n");
  for (const int host : {2, 0, 1}) Start(host, kOneStep, {{"RINGMEND_CLUSTER", dir_ / "cluster"}});
  ExpectOneJob();
}

TEST_F(Launchers, KubernetesGivesTheRankForAHostFile) {
  WriteFile(dir_ / "cluster", "n009 slots=2\n");
  for (const char* index : {"0", "1"}) {
    Start(1, kOneStep, {{"RINGMEND_CLUSTER", dir_ / "cluster"}, {"JOB_COMPLETION_INDEX", index}});
  }
  ExpectOneJob();
}

TEST_F(Launchers, MistakesAreNamed) {
  ExpectRefusal({}, "ringmend run");
  ExpectRefusal(Slurm(1, 1), "--distribution=block");
  ExpectRefusal(Torchrun(3, 3), "RANK: \"3\" is not a number from 0 to 2");
  ExpectRefusal(Torchrun(0, 2, "myself"), "/etc/hosts");
  ExpectRefusal({{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "2"}}, "MASTER_ADDR");
  ExpectRefusal({{"RINGMEND_CLUSTER", dir_ / "absent"}}, dir_ / "absent: cannot read it");
  WriteFile(dir_ / "cluster", "n008\nn009\n");
  Environment variables = Slurm(0, 0);
  variables["RINGMEND_CLUSTER"] = dir_ / "cluster";
  ExpectRefusal(variables, "Slurm started 4 ranks, but the host file");
}

const Command kMpirun = {"mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"};

TEST_F(Launchers, MpirunOnOneHostNeedsNoSetting) {
  Process& job = Start(0, kMpirun + Command{"-n", "3"} + kOneStep, {{"RINGMEND_TOKEN", ""}});
  EXPECT_TRUE(job.Prints("rank 2 of 3"));
  EXPECT_TRUE(job.Exits(0));
}

TEST_F(Launchers, MpirunSpansHosts) {
  // It stands in for ssh. All hosts share the files, and the user namespace.
  std::string agent = "#!/bin/sh\nhost=$1; shift\ncase $host in\n";
  for (const int host : {1, 2}) {
    absl::StrAppend(&agent, NameOf(host), ") exec nsenter --net --target ", network_->PidOf(host),
                    " unshare --uts sh -c \"hostname $host; $*\";;\n");
  }
  WriteFile(dir_ / "agent", agent + "esac\n");
  std::filesystem::permissions(dir_ / "agent", std::filesystem::perms::owner_all);
  WriteFile(dir_ / "cluster", "n008 slots=2\nn009 slots=1\nn010 slots=1\n");
  const Command launch =
      network_->On(0) +
      Command{"unshare",     "--mount", "--uts",
              "sh",          "-ec",     "mount --bind $0 /etc/hosts; hostname n008; exec \"$@\"",
              dir_ / "hosts"} +
      kMpirun +
      Command{"--mca", "plm_rsh_agent", dir_ / "agent",   "--mca", "plm_rsh_no_tree_spawn",
              "1",     "--hostfile",    dir_ / "cluster", "-x",    "RINGMEND_TOKEN_FILE",
              "-x"};
  WriteFile(dir_ / "token", "a token\n");
  for (const std::string& way :
       {"RINGMEND_CLUSTER=" + dir_ / "cluster", std::string("MASTER_ADDR=n008")}) {
    Process job("mpirun", launch + Command{way} + kOneStep,
                {{"RINGMEND_TOKEN_FILE", dir_ / "token"}});
    EXPECT_TRUE(job.Prints("rank 3 of 4")) << way;
    EXPECT_TRUE(job.Exits(0));
  }
}

TEST_F(Launchers, NodesStartInAnyOrderAndMayDifferInSize) {
  Process& last = Start(2, Node(2, 1) + kOneStep);
  Process& middle = Start(1, Node(1, 2, {"--embedded"}) + kOneStep);
  ASSERT_TRUE(last.Prints("waiting for node 0"));
  Process& first = Start(0, Node(0, 2) + kOneStep);
  EXPECT_TRUE(first.Prints("[1] rank 1 of 5"));
  EXPECT_TRUE(middle.Prints("[3] rank 3 of 5"));
  EXPECT_TRUE(last.Prints("[4] rank 4 of 5"));
  for (Process& node : processes_) EXPECT_TRUE(node.Exits(0));
}

TEST_F(Launchers, NodesMeetUnderMutualTlsWithNoToken) {
  ASSERT_TRUE(Succeeds({"openssl", "req", "-x509", "-newkey", "rsa", "-nodes", "-subj", "/CN=job",
                        "-addext", "subjectAltName=DNS:n008,IP:10.77.0.1,IP:10.77.0.2,IP:10.77.0.3",
                        "-keyout", dir_ / "key", "-out", dir_ / "cert"}));
  const Command tls = {"--tls-cert", dir_ / "cert", "--tls-key",
                       dir_ / "key", "--tls-ca",    dir_ / "cert"};
  for (int node = 0; node < 3; ++node) {
    Start(node, Node(node, 1, tls) + kOneStep, {{"RINGMEND_TOKEN", ""}});
  }
  ExpectOneJob();
}

TEST_F(Launchers, NodesGiveTorchrunsVariables) {
  const Command echo = {"sh", "-c", "echo $RANK $LOCAL_RANK $GROUP_RANK $WORLD_SIZE $MASTER_ADDR"};
  for (int node = 0; node < 3; ++node) Start(node, Node(node, 2, {"--embedded"}) + echo);
  EXPECT_TRUE(processes_.back().Prints("[5] 5 1 2 6 " + Network::AddressOf(0)));
}

TEST_F(Launchers, EveryNodeSaysWhoFailedFirst) {
  const Command script = {Trainer(), "init", "allreduce", "1: exit code=9", "allreduce"};
  for (int node = 0; node < 3; ++node) Start(node, Node(node, 1) + script);
  int index = 0;
  for (Process& node : processes_) {
    const bool own = index++ == 1;
    EXPECT_TRUE(node.Prints(own ? "rank 1 failed first: its trainer exited with code 9"
                                : "rank 1 failed first: it ran on another node"));
    EXPECT_TRUE(node.Exits(own ? 9 : 1));
  }
}

TEST_F(Launchers, AnAbsentNodeIsNamedOnTheOthers) {
  for (const int node : {0, 2}) Start(node, Node(node, 1, {"--join-timeout", "4s"}) + kOneStep);
  for (Process& node : processes_) {
    EXPECT_TRUE(node.Prints("node 1 did not come"));
    EXPECT_TRUE(node.Exits(1));
  }
}

TEST_F(Launchers, ARendezvousRefusesStrangersAndMistakesAndGoesOn) {
  Process& host = Start(0, Node(0, 1) + kOneStep);
  Process& second = Start(1, Node(1, 1) + kOneStep);
  ASSERT_TRUE(second.Prints("waiting for node 2"));
  const auto expect_refusal = [](Process& process, const char* complaint) {
    EXPECT_TRUE(process.Prints(complaint));
    EXPECT_NE(process.Wait().value_or(0), 0);
  };
  expect_refusal(Start(2, Node(2, 1) + kOneStep, {{"RINGMEND_TOKEN", "another"}}), "token");
  expect_refusal(Start(2, Node(2, 1) + kOneStep, {{"RINGMEND_TOKEN", ""}}), "token");
  expect_refusal(Start(2, Node(1, 1) + kOneStep), "node 1 is already");
  expect_refusal(Start(2, Node(3, 1) + kOneStep), "node 3 is out of range");
  Command larger = Node(2, 1);
  *(std::ranges::find(larger, "--nnodes") + 1) = "4";
  expect_refusal(Start(2, larger + kOneStep), "3 nodes, not 4");
  EXPECT_TRUE(Start(2, Node(2, 1) + kOneStep).Exits(0));
  EXPECT_TRUE(host.Exits(0));
  EXPECT_TRUE(second.Exits(0));
}

TEST_F(Launchers, ARendezvousNeedsATokenAndHeedsSignals) {
  EXPECT_TRUE(Start(0, Node(0, 1) + kOneStep, {{"RINGMEND_TOKEN", ""}}).Prints("token"));
  for (const int signal : {SIGINT, SIGKILL}) {
    const std::string mark = UniqueName();
    Process& node = Start(0, Node(0, 1) + kOneStep, {{"JOB_MARK", mark}});
    ASSERT_TRUE(node.Prints("waiting for nodes 1, 2"));
    node.Signal(signal);
    EXPECT_TRUE(node.Exits(128 + signal));
    EXPECT_TRUE(Eventually([&] { return ProcessesWith("JOB_MARK", mark).empty(); }));
  }
}

}  // namespace
}  // namespace ringmend::test
