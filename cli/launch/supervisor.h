// Starts the processes of a job, watches them, and ends them.
#pragma once

#include <sys/types.h>

#include <csignal>

#include "cli/launch/job.h"

namespace ringmend {

// SIGCHLD and the signals that are passed on to trainers.
sigset_t SupervisedSignals();

// Runs `job` to its end, restarting it as its options allow, and exits with its code. If `parent`
// dies, it kills the job at once. The process must be a subreaper that has blocked
// SupervisedSignals().
[[noreturn]] void Supervise(Job& job, pid_t parent);

}  // namespace ringmend
