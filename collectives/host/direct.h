// Algorithms in which each member talks to every other, so that data crosses one link only.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "collectives/host/progress_engine.h"
#include "collectives/host/ring.h"

namespace ringmend {

// The bytes to send to and receive from one peer. Either direction may be empty.
struct PeerExchange {
  Peer peer;
  Bytes send;
  MutableBytes receive;
  size_t sent = 0;
  size_t received = 0;
};

// Links may still refer to lent memory (see Link::Lend) when either function returns.
absl::Status RunExchanges(std::span<PeerExchange> exchanges, ProgressEngine& engine);

// Computes what RunRing does, but with one step for each phase. Each member reduces its own part,
// reading directly from the others' memory where that is shared. `exchanges` has one entry for each
// other member, in ring order starting with the next member.
absl::Status RunDirect(const Plan& plan, std::span<PeerExchange> exchanges, std::byte* scratch,
                       ProgressEngine& engine);

}  // namespace ringmend
