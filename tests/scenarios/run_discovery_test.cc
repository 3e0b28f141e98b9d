// How `ringmend run` finds its other nodes, and how `ringmend status` finds `ringmend run`.
#include <unistd.h>

#include "tests/scenarios/launcher.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

const Command kPrintPlace = Shell(2, "echo rank $RANK of $WORLD_SIZE");

// Starts two launchers with the variables and flags that `of_node` returns for each.
void ExpectOneJob(absl::FunctionRef<Command(const std::string& node)> of_node,
                  const Command& flags = {}) {
  Launcher first(flags + kPrintPlace, Command{"env"} + of_node("0"));
  Launcher second(flags + kPrintPlace, Command{"env"} + of_node("1"));
  EXPECT_TRUE(first.Prints("rank 1 of 4") && first.Exits(0));
  EXPECT_TRUE(second.Prints("rank 3 of 4") && second.Exits(0));
}

class Scheduler : public testing::Test {
 protected:
  const ReservedPort reserved_ = ReservedPort::Take().value();
  const std::string port_ = absl::StrCat(reserved_.number());
  const std::string address_ = "127.0.0.1:" + port_;
  // The rendezvous is on the port after MASTER_PORT.
  const std::string master_port_ = absl::StrCat("MASTER_PORT=", reserved_.number() - 1);
};

TEST_F(Scheduler, TorchrunsVariablesMakeOneJob) {
  ExpectOneJob([&](const std::string& node) {
    return Command{"PET_NNODES=2", "PET_NODE_RANK=" + node, "PET_MASTER_ADDR=127.0.0.1",
                   "PET_MASTER_PORT=" + port_};
  });
  ExpectOneJob([&](const std::string& node) {
    return Command{"PET_NNODES=2:2", "JOB_COMPLETION_INDEX=" + node,
                   "PET_RDZV_ENDPOINT=" + address_};
  });
}

TEST_F(Scheduler, TheTasksOfASlurmStepMakeOneJob) {
  ExpectOneJob([&](const std::string& node) {
    return Command{"SLURM_STEP_NODELIST=localhost", "SLURM_STEP_TASKS_PER_NODE=2",
                   "SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID=" + node, master_port_};
  });
}

TEST_F(Scheduler, TheProcessesOfMpirunMakeOneJob) {
  const auto mpirun = [](const std::string& node) {
    return Command{"OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK=" + node};
  };
  ExpectOneJob([&](const std::string& node) {
    return mpirun(node) + Command{"MASTER_ADDR=127.0.0.1", master_port_};
  });
  ExpectOneJob(mpirun, {"--rendezvous", address_});
}

TEST_F(Scheduler, ANodeThatCannotFindTheOthersRefusesToRunAlone) {
  const std::vector<std::pair<Command, std::string>> cases = {
      {{"PET_NNODES=2"}, "PET_NNODES says that the job has 2 nodes, but this node's rank"},
      {{"PET_NNODES=2", "PET_NODE_RANK=1"}, "the address of node 0 is not known"},
      {{"PET_NNODES=1:4"}, "PET_NNODES is a range"},
      {{"PET_NNODES=two"}, "PET_NNODES: \"two\" is not a number"},
      {{"OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK=1"}, "set MASTER_ADDR"},
  };
  for (const auto& [variables, complaint] : cases) {
    Launcher job(kPrintPlace, Command{"env"} + variables);
    EXPECT_TRUE(job.Exits(2));
    EXPECT_TRUE(job.Prints(complaint));
    EXPECT_TRUE(job.Prints("--nnodes 1 to run on this node alone"));
  }
}

TEST_F(Scheduler, FlagsWinAndANestedLauncherRunsAlone) {
  Launcher job(Command{"-n", "2", "--nnodes", "1", "--embedded", "--", Cli(), "run"} + kPrintPlace,
               {"env", "PET_NNODES=2", "PET_NODE_RANK=1", "PET_RDZV_ENDPOINT=" + address_});
  EXPECT_TRUE(job.Exits(0));
  EXPECT_TRUE(job.Prints("[1] [1] rank 1 of 2"));
}

const Command kPausedJob = {"-n", "2", "--", Trainer(), "init", "pause"};

// In a network namespace of its own, `ringmend status` finds only the launchers of the test.
using LocalStatus = NetworkTest;

TEST_F(LocalStatus, NeedsNoAddressOrTokenUnlessThereAreSeveralJobs) {
  const Network network(1);
  const Command status = network.On(0) + Command{Cli(), "status"};
  Launcher first(kPausedJob, network.On(0));
  ASSERT_TRUE(first.Prints("paused", 2));
  EXPECT_TRUE(Process("status", status).Prints("rank 0 is running"));

  Launcher second(kPausedJob, network.On(0));
  ASSERT_TRUE(second.Prints("paused", 2));
  Process choices("status", status);
  ASSERT_TRUE(choices.Exits(2) && choices.Prints("you have 2 jobs on this host"));
  const std::string list = choices.Output();
  const size_t start = list.find("127.0.0.1:");
  const std::string address = list.substr(start, list.find(' ', start) - start);
  EXPECT_TRUE(Process("status", status + Command{address}).Prints("rank 0 is running"));
}

TEST_F(LocalStatus, TellsAnotherUserNothing) {
  // A Network has only one user, so this makes a network namespace without a user namespace.
  if (geteuid() != 0 || !Succeeds({"unshare", "--net", "true"})) {
    GTEST_SKIP() << "only root can start a process of another user in a network namespace";
  }
  Launcher job(kPausedJob,
               {"unshare", "--net", "sh", "-c", R"(ip link set lo up; exec "$@")", "sh"});
  ASSERT_TRUE(job.Prints("paused", 2));
  const Command enter = {"nsenter", "--net", "--target", absl::StrCat(job.pid())};
  EXPECT_TRUE(Process("owner", enter + Command{Cli(), "status"}).Exits(0));
  // The capability lets that user load a program and libraries from root's own folders.
  Process other("other", enter + Command{"setpriv", "--reuid=65534", "--regid=65534",
                                         "--clear-groups", "--inh-caps=+dac_override",
                                         "--ambient-caps=+dac_override", Cli(), "status"});
  EXPECT_TRUE(other.Exits(2));
  EXPECT_TRUE(other.Prints("you have no `ringmend run` on this host"));
}

}  // namespace
}  // namespace ringmend::test
