// Works out a job's exit code and the launcher's last lines.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/launch/job_events.h"
#include "cli/launch/rank_processes.h"
#include "cli/launch/replacer.h"

namespace ringmend {

// What the supervisor knows when the last trainer has ended.
struct JobEnd {
  LocalRanks ranks;  // As they were before the remaining daemons were killed.
  std::optional<RankFailure> first_failure;
  std::optional<std::string> mismatch;  // The error that caused `first_failure`, if one did.
  int stop_signal = 0;                  // The user's, if it came before any failure.
};

struct JobResult {
  int exit_code = 0;
  std::vector<std::string> lines;
};

// `replacer` is null under on-failure=abort.
JobResult ResultOf(const JobEnd& end, const JobEvents& events, const Replacer* replacer);

}  // namespace ringmend
