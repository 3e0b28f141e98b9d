// Algorithms in which each member talks to every other, so that data crosses one link only.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "collectives/host/progress_engine.h"
#include "collectives/host/ring.h"

namespace ringmend {

// What is swapped with one peer. Either direction may be empty.
struct Trade {
  Peer peer;
  Bytes give;
  MutableBytes take;
  size_t given = 0;
  size_t taken = 0;
};

// In both functions, memory may still be lent when they return.
absl::Status RunTrades(std::span<Trade> trades, ProgressEngine& engine);

// Does what RunRing does, in one step for each half. Each member reduces its own part, straight
// from the others' memory where that is shared. `trades` has a peer for each other member, starting
// with the next.
absl::Status RunDirect(const Plan& plan, std::span<Trade> trades, std::byte* scratch,
                       ProgressEngine& engine);

}  // namespace ringmend
