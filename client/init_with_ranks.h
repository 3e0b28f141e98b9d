// Joining a job whose ranks are numbered by another framework. Defined in embedded/init.cc.
#pragma once

#include <vector>

#include "ringmend/ringmend.h"

namespace ringmend {

// Like Init with an embedded worker, but the worker at position i of `peers` has the rank
// `ranks[i]`, in every call, error and log line. The ranks are distinct. If one is beyond the limit
// on a job's size, the positions are the ranks.
absl::StatusOr<Group> InitWithRanks(const Options& options, const std::vector<int>& ranks);

}  // namespace ringmend
