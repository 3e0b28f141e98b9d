// Finds out which rank this process is, and who its peers are.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/config/settings.h"

namespace ringmend {

// What the settings and the launcher's variables say, before anyone has been asked.
struct Place {
  std::string
      source;     // "torchrun", "the host file hosts.txt", ...; empty if nothing says anything.
  int rank = -1;  // Negative if it is not known.
  int size = 0;
  std::vector<std::string> peers;  // Empty if the launcher does not tell them.
  std::vector<std::string> tasks;  // From TF_CONFIG.
  std::string rendezvous;          // HOST:PORT at which rank 0 then collects them.
  bool many_hosts = false;         // Of such a job.
};

// Takes the first of these that is present: the settings `peers` and `cluster`, and the variables
// of torchrun, Open MPI, TF_CONFIG and Slurm. Later ones only supply a missing rank.
absl::StatusOr<Place> FindPlace(const SettingTexts& texts);

// The settings of a worker: `given`, then the RINGMEND_ variables, then FindPlace. If the ranks
// have to meet, it waits for that, for `join-timeout` at most, and heeds InterruptRequested.
absl::StatusOr<Settings> ResolveSettings(const SettingTexts& given);

}  // namespace ringmend
