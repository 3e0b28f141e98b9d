// What each process of a job is told.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/launch/launch.h"
#include "cli/launch/port.h"
#include "cli/launch/process.h"
#include "server/settings.h"

namespace ringmend {

// Holds the job's ports for as long as it lives, so a rank can be started more than once.
class Job {
 public:
  // Takes ports and a token. INVALID_ARGUMENT means that a worker would refuse the settings.
  static absl::StatusOr<Job> Plan(const LaunchOptions& options);

  const LaunchOptions& options() const { return options_; }
  const Settings& settings() const { return settings_; }  // Those of rank 0.

  // Commands and environments. The caller connects input and output.
  SpawnOptions Daemon(int rank) const;
  SpawnOptions Trainer(int rank) const;

 private:
  Job() = default;
  std::string SocketOf(int rank) const;

  LaunchOptions options_;
  Settings settings_;
  std::vector<ReservedPort> ports_;  // By rank, and then MASTER_PORT.
  std::string id_;
  std::string peers_;
  Environment environment_;  // What all processes share.
};

}  // namespace ringmend
