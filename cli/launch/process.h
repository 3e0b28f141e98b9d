// Starting and ending child processes.
#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ringmend {

using Environment = std::map<std::string, std::string>;

Environment OwnEnvironment();

struct SpawnOptions {
  std::vector<std::string> command;  // The first word is looked up in this process's PATH.
  Environment environment;
  int input = -1;  // Negative for /dev/null.
  int output = 1;
  int error = 2;
};

// Starts a child as the leader of a new process group, with no signal blocked. The kernel kills it
// when the calling thread ends. NOT_FOUND means that there is no such command.
absl::StatusOr<pid_t> Spawn(const SpawnOptions& options);

// The live and the unreaped children of `parent`.
std::vector<pid_t> ChildrenOf(pid_t parent);

// Kills and reaps every child. In a subreaper, which inherits their orphans, that ends all
// descendants, even those that left their process group.
void KillChildren();

// For a status from waitpid: what a shell would put in $?, and "was killed by SIGSEGV".
int ExitCodeOf(int wait_status);
std::string DescribeExit(int wait_status);

// The pending, blocked signal that asks this process to stop, or zero. SIGCHLD counts as one: it is
// the supervisor's parent-death signal, and this is called before the supervisor has children.
int PendingStopSignal();

// "SIGTERM"
std::string SignalName(int signal);

}  // namespace ringmend
