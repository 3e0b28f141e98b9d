// What the environment and the host say about this process.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "server/config/settings.h"

namespace ringmend {

// Returns an environment variable, or an empty string if it is not set.
std::string Variable(const char* name);

// Whether `host` is this host's name, with or without a domain.
bool IsOwnHostName(absl::string_view host);

// The JobId::launch of this process's Slurm step, or an empty string unless it has `tasks` tasks.
std::string SlurmLaunchId(int tasks);

// Unless `job-id` is set, fills in `settings.job_id` with the scheduler's id and `launch_id`.
void FillJobId(const std::string& launch_id, Settings& settings);

}  // namespace ringmend
