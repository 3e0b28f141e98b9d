// Finds out which rank this process is, and who its peers are.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/config/settings.h"

namespace ringmend {

// This process's place in the job, as far as the settings and the launcher's environment variables
// tell without any network traffic.
struct LaunchInfo {
  // Where this came from: "torchrun", "the host file hosts.txt" and so on. Empty if there is no
  // source.
  std::string source;
  int rank = -1;  // Negative if it is not known.
  int size = 0;
  std::vector<std::string> peers;  // Empty if the launcher provides no addresses.
  std::vector<std::string> tasks;  // From TF_CONFIG.
  std::string rendezvous;          // In that case, the HOST:PORT where rank 0 collects them.
  bool many_hosts = false;         // Whether the rendezvous spans several hosts.
  std::string launch_id;           // See JobId.
};

// Takes the first of these that is present: the settings `peers` and `cluster`, and the variables
// of torchrun, Open MPI, MPICH, TF_CONFIG and Slurm. Later ones only supply a missing rank.
absl::StatusOr<LaunchInfo> FindLaunchInfo(const SettingTexts& texts);

// Returns a worker's settings from, in order of precedence, `given`, the RINGMEND_ variables and
// FindLaunchInfo. If a rendezvous is needed, it blocks for at most `join-timeout`, or until
// InterruptRequested.
absl::StatusOr<Settings> ResolveSettings(const SettingTexts& given);

}  // namespace ringmend
