// Jobs under other launchers and on several hosts. Each runs in a network of its own, so it can use
// fixed ports and made-up names.
#include "tests/support/cluster.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <list>

#include "absl/strings/str_cat.h"

namespace ringmend::test {
namespace {

const Command kPlaceAndReduce = {Trainer(), "init", "place", "allreduce shape=100000"};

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
    Process& process = Start(0, kPlaceAndReduce, variables);
    EXPECT_TRUE(process.Prints("failed: INVALID_ARGUMENT"));
    EXPECT_TRUE(process.Prints(complaint));
  }

  static Command Node(int node, int ranks, const Command& flags = {}) {
    return Command{Cli(),          "run",      "-n",          absl::StrCat(ranks),
                   "--nnodes",     "3",        "--node-rank", absl::StrCat(node),
                   "--rendezvous", "n008:7400"} +
           flags + Command{"--"};
  }

  // Gives each host an interface fast0 as well, with an address in 10.88.0.0/24.
  void AddSecondNetwork() const {
    for (int host = 0; host < 3; ++host) {
      network_->Configure(host,
                          absl::StrCat("ip link add fast0 type bridge; ip link set fast0 up; ",
                                       "ip address add 10.88.0.", host + 1,
                                       "/32 dev fast0; ip route add 10.88.0.0/24 dev eth0"));
    }
  }

  // Starts ranks 0 and 1 on their hosts, and returns what rank 0 says when it loses rank 1, which
  // includes the address that it had for it.
  std::string LossOfRankOne(const Environment& first, const Environment& second) {
    const Command training = {Trainer(), "init", "allreduce", "pause", "allreduce"};
    Process& survivor = Start(0, training, first);
    Process& lost = Start(1, training, second);
    EXPECT_TRUE(survivor.Prints("paused"));
    lost.Kill();
    survivor.Signal(SIGUSR1);
    EXPECT_TRUE(survivor.Exits(1));
    return survivor.Output();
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
    Start(node, kPlaceAndReduce, Slurm(rank, node));
  }
  ExpectOneJob();
}

TEST_F(Launchers, TorchrunsVariablesMakeAJobAndOutrankSlurms) {
  for (int rank = 0; rank < 3; ++rank) {
    Environment variables = Torchrun(rank, 3);
    variables.merge(Slurm(0, 0));
    Start(rank, kPlaceAndReduce, variables);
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
    Start(rank, kPlaceAndReduce, {{"RINGMEND_WORKER", "unix:@w"}});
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
  for (const int host : {2, 0, 1})
    Start(host, kPlaceAndReduce, {{"RINGMEND_CLUSTER", dir_ / "cluster"}});
  ExpectOneJob();
}

TEST_F(Launchers, KubernetesGivesTheRankForAHostFile) {
  WriteFile(dir_ / "cluster", "n009 slots=2\n");
  for (const char* index : {"0", "1"}) {
    Start(1, kPlaceAndReduce,
          {{"RINGMEND_CLUSTER", dir_ / "cluster"}, {"JOB_COMPLETION_INDEX", index}});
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

// The overload below would hide the one for commands.
using test::operator+;  // NOLINT(misc-unused-using-decls)

Environment operator+(Environment variables, Environment overrides) {
  overrides.merge(variables);
  return overrides;
}

// A task of a Slurm step on one node. Every such step gets the same ports.
Environment Task(int rank, int size, const std::string& job, const std::string& step = "0") {
  return {{"SLURM_STEP_NODELIST", "n008"},
          {"SLURM_STEP_TASKS_PER_NODE", absl::StrCat(size)},
          {"SLURM_STEP_NUM_TASKS", absl::StrCat(size)},
          {"SLURM_JOB_ID", job},
          {"SLURM_STEP_ID", step},
          {"SLURM_PROCID", absl::StrCat(rank)},
          {"MASTER_PORT", "29500"}};
}

TEST_F(Launchers, JobsAndStepsWhosePortsCoincideDoNotMerge) {
  Process& first = Start(0, kPlaceAndReduce, Task(0, 2, "7"));
  ASSERT_TRUE(first.Prints("waiting for rank 1"));
  EXPECT_TRUE(Start(0, kPlaceAndReduce, Task(1, 2, "8")).Prints("it belongs to job 8, not job 7"));
  EXPECT_TRUE(processes_.back().Exits(1));
  EXPECT_TRUE(Start(0, kPlaceAndReduce, Task(1, 2, "7", "1")).Prints("step 1, not Slurm step 0"));
  EXPECT_TRUE(processes_.back().Exits(1));
  Start(0, kPlaceAndReduce, Task(1, 2, "8") + Environment{{"RINGMEND_JOB_ID", "7"}});
  EXPECT_TRUE(first.Exits(0));
}

TEST_F(Launchers, ARendezvousRefusesOtherJobs) {
  const auto rank = [](int number, const char* job, const char* run) {
    return Torchrun(number, 2) + Environment{{"SLURM_JOB_ID", job}, {"TORCHELASTIC_RUN_ID", run}};
  };
  Process& first = Start(0, kPlaceAndReduce, rank(0, "7", "a"));
  EXPECT_TRUE(
      Start(1, kPlaceAndReduce, rank(1, "8", "a")).Prints("it belongs to job 8, not job 7"));
  EXPECT_TRUE(Start(1, kPlaceAndReduce, rank(1, "7", "b")).Prints("run b, not torchrun run a"));
  Start(1, kPlaceAndReduce, rank(1, "7", "a"));
  EXPECT_TRUE(first.Exits(0));

  Start(0, Node(0, 1) + kPlaceAndReduce, {{"SLURM_JOB_ID", "7"}});
  EXPECT_TRUE(
      Start(1, Node(1, 1) + kPlaceAndReduce, {{"SLURM_JOB_ID", "8"}}).Prints("job 8, not job 7"));
}

TEST_F(Launchers, AReplacementMayComeFromAnotherStepOrByHandButNotFromAnotherJob) {
  const auto start = [this](const Environment& variables) -> Process& {
    return Start(0, {Trainer(), "init", "pause"},
                 variables + Environment{{"RINGMEND_ON_FAILURE", "continue"}});
  };
  for (int rank = 0; rank < 3; ++rank) start(Task(rank, 3, "7"));
  for (Process& process : processes_) ASSERT_TRUE(process.Prints("paused"));
  const Environment by_hand = {
      {"RINGMEND_RANK", "2"}, {"RINGMEND_PEERS", "127.0.0.1:29501,127.0.0.1:29502,127.0.0.1:7400"}};
  for (const Environment& variables :
       {Task(2, 3, "7", "1"), by_hand, Task(0, 1, "7", "2") + by_hand}) {
    processes_.back().Kill();
    EXPECT_TRUE(start(variables).Prints("done: init"));
  }
  EXPECT_TRUE(start(Task(2, 3, "8")).Prints("it belongs to job 8, not job 7"));
}

TEST_F(Launchers, AMasterWhoseOwnNameIsLoopbackIsJoined) {
  WriteFile(dir_ / "debian", "127.0.0.1 localhost\n127.0.1.1 n008\n");
  const Command debian = WithMounts("mount --bind " + dir_ / "debian" + " /etc/hosts");
  for (const char* local_size : {"", "2"}) {
    processes_.clear();
    for (int rank = 0; rank < 4; ++rank) {
      Start(rank / 2, rank < 2 ? debian + kPlaceAndReduce : kPlaceAndReduce,
            Torchrun(rank, 4) + Environment{{"LOCAL_WORLD_SIZE", local_size}});
    }
    ExpectOneJob();
  }
}

TEST_F(Launchers, AMasterThatIsLoopbackIsNamedAsTheCauseOfAWait) {
  const Environment variables = {{"LOCAL_WORLD_SIZE", ""}, {"RINGMEND_JOIN_TIMEOUT", "100ms"}};
  EXPECT_TRUE(Start(1, kPlaceAndReduce, Torchrun(1, 2, "myself") + variables)
                  .Prints("myself resolves to the loopback address 127.0.1.1"));
}

TEST_F(Launchers, GloosOrNcclsVariableChoosesTheInterface) {
  AddSecondNetwork();
  const std::vector<std::pair<Environment, std::string>> cases = {
      {{{"GLOO_SOCKET_IFNAME", "fast0"}, {"NCCL_SOCKET_IFNAME", "eth"}}, "10.88.0.2"},
      {{{"NCCL_SOCKET_IFNAME", "ib,fa"}}, "10.88.0.2"},
      {{{"NCCL_SOCKET_IFNAME", "^eth"}}, "10.88.0.2"},
      {{{"NCCL_SOCKET_IFNAME", "=fast,eth0"}}, "10.77.0.2"},
      {{{"GLOO_SOCKET_IFNAME", "fast0"}, {"RINGMEND_LISTEN", "0.0.0.0:7400"}}, "10.88.0.2"}};
  for (const auto& [variables, address] : cases) {
    EXPECT_THAT(LossOfRankOne(Torchrun(0, 2) + variables, Torchrun(1, 2) + variables),
                testing::HasSubstr("lost rank 1 (" + address));
  }
  const Environment fast = {{"GLOO_SOCKET_IFNAME", "fast0"}};
  const Environment listen = {{"RINGMEND_LISTEN", "10.77.0.2:7400"}};
  EXPECT_THAT(LossOfRankOne(Torchrun(0, 2) + fast, Torchrun(1, 2) + fast + listen),
              testing::HasSubstr("lost rank 1 (10.77.0.2:7400)"));
  const Environment listed = fast + Environment{{"RINGMEND_PEERS", "n008:7400,n009:7400"}};
  EXPECT_THAT(LossOfRankOne(listed, listed), testing::HasSubstr("lost rank 1 (10.88.0.2:7400)"));
  ExpectRefusal(Torchrun(0, 2) + Environment{{"GLOO_SOCKET_IFNAME", "fast"}},
                "GLOO_SOCKET_IFNAME: \"fast\" matches no interface");
}

TEST_F(Launchers, HostsBehindNatAdvertiseAnotherAddress) {
  // Host N is reached only as 10.99.0.N, and its port 7400 also as 8400.
  for (int host = 0; host < 3; ++host) {
    const std::string own = Network::AddressOf(host);
    network_->Configure(
        host, absl::StrCat("ip route add 10.99.0.0/24 dev eth0; nft 'table ip nat { chain in { ",
                           "type nat hook prerouting priority -100; ip daddr ", own, " drop; ",
                           "tcp dport 8400 dnat to ", own, ":7400; dnat to ", own, "; }; }'"));
    for (int other = 0; other < 3; ++other) {
      if (other == host) continue;
      network_->Configure(
          host, absl::StrCat("ip route add 10.99.0.", other, " via ", Network::AddressOf(other)));
    }
    network_->Configure(host, absl::StrCat("ip route add unreachable 10.99.0.", host));
  }
  const Environment first = {{"RINGMEND_ADVERTISE", "10.99.0.0"}};
  const Environment second = {{"RINGMEND_ADVERTISE", "10.99.0.1:8400"},
                              {"RINGMEND_LISTEN", "10.77.0.2:7400"}};
  EXPECT_THAT(
      LossOfRankOne(Torchrun(0, 2, "10.99.0.0") + first, Torchrun(1, 2, "10.99.0.0") + second),
      testing::HasSubstr("lost rank 1 (10.99.0.1:8400)"));

  processes_.clear();
  for (int node = 0; node < 3; ++node) {
    Command launcher = Node(node, 1, {"--advertise", absl::StrCat("10.99.0.", node)});
    *(std::ranges::find(launcher, "--rendezvous") + 1) = "10.99.0.0:7400";
    Start(node, launcher + kPlaceAndReduce);
  }
  ExpectOneJob();
}

TEST_F(Launchers, PmisVariablesMakeAJobUnlessSlurmSetThem) {
  const auto pmi = [](int rank, int size) {
    return Environment{{"PMI_RANK", absl::StrCat(rank)}, {"PMI_SIZE", absl::StrCat(size)}};
  };
  for (int rank = 0; rank < 2; ++rank) {
    Start(0, kPlaceAndReduce, pmi(rank, 2) + Environment{{"MPI_LOCALNRANKS", "2"}});
  }
  ExpectOneJob();
  processes_.clear();
  for (int rank = 0; rank < 4; ++rank) {
    const int node = std::max(rank - 1, 0);
    Start(node, kPlaceAndReduce, Slurm(rank, node) + pmi(rank, 4));
  }
  ExpectOneJob();
}

TEST_F(Launchers, EachRankOfAHostHasItsOwnMetricsPortAlsoOverIPv6) {
  const Command script = {Trainer(), "init", "pause"};
  for (int rank = 0; rank < 2; ++rank) {
    Start(0, script,
          Torchrun(rank, 2) +
              Environment{{"LOCAL_RANK", absl::StrCat(rank)}, {"RINGMEND_METRICS", "[::1]:9400"}});
  }
  Start(1,
        Command{Cli(), "run", "-n", "2", "--embedded", "--metrics", "[::1]:9400", "--"} + script);
  for (Process& process : processes_) ASSERT_TRUE(process.Prints("paused"));
  const Command scrape = {"python3", "-c",
                          "import http.client; c = http.client.HTTPConnection('::1', 9401); "
                          "c.request('GET', '/metrics'); print(c.getresponse().read().decode())"};
  for (const int host : {0, 1}) {
    EXPECT_TRUE(Start(host, scrape).Prints(R"(ringmend_members{rank="1"} 2)"));
  }
}

const Command kMpirun = {"mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"};

TEST_F(Launchers, MpirunOnOneHostNeedsNoSetting) {
  Process& job = Start(0, kMpirun + Command{"-n", "3"} + kPlaceAndReduce, {{"RINGMEND_TOKEN", ""}});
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
    Process job("mpirun", launch + Command{way} + kPlaceAndReduce,
                {{"RINGMEND_TOKEN_FILE", dir_ / "token"}});
    EXPECT_TRUE(job.Prints("rank 3 of 4")) << way;
    EXPECT_TRUE(job.Exits(0));
  }
}

TEST_F(Launchers, NodesStartInAnyOrderAndMayDifferInSize) {
  Process& last = Start(2, Node(2, 1) + kPlaceAndReduce);
  Process& middle = Start(1, Node(1, 2, {"--embedded"}) + kPlaceAndReduce);
  ASSERT_TRUE(last.Prints("waiting for node 0"));
  Process& first = Start(0, Node(0, 2) + kPlaceAndReduce);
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
    Start(node, Node(node, 1, tls) + kPlaceAndReduce, {{"RINGMEND_TOKEN", ""}});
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
  for (const int node : {0, 2})
    Start(node, Node(node, 1, {"--join-timeout", "4s"}) + kPlaceAndReduce);
  for (Process& node : processes_) {
    EXPECT_TRUE(node.Prints("node 1 did not come"));
    EXPECT_TRUE(node.Exits(1));
  }
}

TEST_F(Launchers, ARendezvousRefusesStrangersAndMistakesAndGoesOn) {
  Process& host = Start(0, Node(0, 1) + kPlaceAndReduce);
  Process& second = Start(1, Node(1, 1) + kPlaceAndReduce);
  ASSERT_TRUE(second.Prints("waiting for node 2"));
  const auto expect_refusal = [](Process& process, const char* complaint) {
    EXPECT_TRUE(process.Prints(complaint));
    EXPECT_NE(process.Wait().value_or(0), 0);
  };
  expect_refusal(Start(2, Node(2, 1) + kPlaceAndReduce, {{"RINGMEND_TOKEN", "another"}}), "token");
  expect_refusal(Start(2, Node(2, 1) + kPlaceAndReduce, {{"RINGMEND_TOKEN", ""}}), "token");
  expect_refusal(Start(2, Node(1, 1) + kPlaceAndReduce), "node 1 is already");
  expect_refusal(Start(2, Node(3, 1) + kPlaceAndReduce), "node 3 is out of range");
  Command larger = Node(2, 1);
  *(std::ranges::find(larger, "--nnodes") + 1) = "4";
  expect_refusal(Start(2, larger + kPlaceAndReduce), "3 nodes, not 4");
  EXPECT_TRUE(Start(2, Node(2, 1) + kPlaceAndReduce).Exits(0));
  EXPECT_TRUE(host.Exits(0));
  EXPECT_TRUE(second.Exits(0));
}

TEST_F(Launchers, ARendezvousNeedsATokenAndHeedsSignals) {
  EXPECT_TRUE(Start(0, Node(0, 1) + kPlaceAndReduce, {{"RINGMEND_TOKEN", ""}}).Prints("token"));
  for (const int signal : {SIGINT, SIGKILL}) {
    const std::string mark = UniqueName();
    Process& node = Start(0, Node(0, 1) + kPlaceAndReduce, {{"JOB_MARK", mark}});
    ASSERT_TRUE(node.Prints("waiting for nodes 1, 2"));
    node.Signal(signal);
    EXPECT_TRUE(node.Exits(128 + signal));
    EXPECT_TRUE(Eventually([&] { return ProcessesWith("JOB_MARK", mark).empty(); }));
  }
}

}  // namespace
}  // namespace ringmend::test
