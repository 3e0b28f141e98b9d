// The interface that moves the data of one group's calls, for host or for GPU tensors.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "collectives/call.h"

namespace ringmend {

class Pager;

class Communicator {
 public:
  virtual ~Communicator() = default;

  // Runs a call that CheckCall accepts, on the calling thread. Only one call may run at a time.
  // `pager` may be null if no tensor's `data` is null. After an error, the outputs hold unspecified
  // values, nothing refers to their memory any more, and the communicator cannot be used again.
  virtual absl::Status Run(const Call& call, uint64_t sequence, Pager* pager) = 0;
};

}  // namespace ringmend
