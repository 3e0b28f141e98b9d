// Finds out from the scheduler's environment variables whether the job has other nodes.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "cli/launch/launch.h"

namespace ringmend {

struct NodePlacement {
  int nodes = 1;
  int node_rank = 0;
  std::string rendezvous;
  std::string source;  // What supplied the number of nodes, if no flag did.
};

// Each value comes from its flag, or else from torchrun's PET_ variables, or else from whatever
// started this process as one of several tasks. If the job has several nodes and a value is
// missing, the result is INVALID_ARGUMENT, because this node would otherwise train alone.
absl::StatusOr<NodePlacement> FindNodePlacement(const LaunchOptions& options);

}  // namespace ringmend
