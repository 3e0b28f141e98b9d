// Algorithms in which each member talks to every other, so that data crosses one link only.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "collectives/host/exchange.h"
#include "collectives/host/multicast.h"
#include "collectives/host/ring.h"

namespace ringmend {

// Computes what RunRing does, but with one step for each phase. Each member reduces its own part,
// reading directly from the others' memory where that is shared. `exchanges` has one entry for each
// other member, in ring order starting with the next member. Links may still refer to lent memory
// (see Link::Lend) when this returns.
absl::Status RunDirect(const Plan& plan, std::span<PeerExchange> exchanges, std::byte* scratch,
                       Multicast& multicast, ProgressEngine& engine);

}  // namespace ringmend
