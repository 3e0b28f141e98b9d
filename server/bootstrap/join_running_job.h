// Gets ranks in a job that is running, from the address of any one of its workers.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/config/settings.h"

namespace ringmend {

// Asks the job for one rank for each of `ports`, on which the new workers will listen, and returns
// those ranks. It sets `peers` in `texts`, and adds the job's other shared settings unless they are
// set. It waits for `join-timeout` at most, or until InterruptRequested.
absl::StatusOr<std::vector<int>> JoinRunningJob(const std::string& address,
                                                const std::vector<int>& ports, SettingTexts& texts);

}  // namespace ringmend
