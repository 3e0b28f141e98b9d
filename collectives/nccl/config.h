// The fields of ncclConfig_t that a caller may set for a group's communicators.
#pragma once

#include <climits>
#include <string>

namespace ringmend {

struct NcclConfig {
  static constexpr int kUnset = INT_MIN;  // As in NCCL.

  int min_ctas = kUnset;
  int max_ctas = kUnset;
  int cga_cluster_size = kUnset;
  std::string net_name;
};

}  // namespace ringmend
