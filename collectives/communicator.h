// Moves the data of one group's calls.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "collectives/call.h"

namespace ringmend {

class Pager;

class Communicator {
 public:
  virtual ~Communicator() = default;

  // Runs a call that CheckCall accepts, on the calling thread; one at a time. `pager` may be null
  // if every tensor has its `data`. After an error, outputs hold unspecified values, nothing refers
  // to them any more, and the communicator is of no further use.
  virtual absl::Status Run(const Call& call, uint64_t sequence, Pager* pager) = 0;
};

}  // namespace ringmend
