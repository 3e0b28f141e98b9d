// Parsers for host files, Slurm's lists and TF_CONFIG. They do no I/O. Every failure is
// INVALID_ARGUMENT, and names the line, field or item at fault.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ringmend {

inline constexpr size_t kMaxClusterBytes = size_t{1} << 20;
inline constexpr int kDefaultPort = 7400;

// Slurm's "n[08-10],solo" is n08, n09, n10 and solo.
absl::StatusOr<std::vector<std::string>> ExpandNodeList(absl::string_view list);

// Slurm's "2(x3),1" is 2, 2, 2 and 1.
absl::StatusOr<std::vector<int>> ExpandTaskCounts(absl::string_view counts);

// Lines of "HOST[:PORT] [slots=N]". Returns HOST:PORT by rank; slots take consecutive ports.
absl::StatusOr<std::vector<std::string>> ParseHostFile(absl::string_view text);

struct TfCluster {
  int rank = -1;
  std::vector<std::string> peers;  // The chief, and then the workers.
  std::vector<std::string> tasks;  // "/job:worker/task:0", by rank.
};

// Fails for a task that is neither the chief nor a worker, since it has no rank.
absl::StatusOr<TfCluster> ParseTfConfig(absl::string_view json);

}  // namespace ringmend
