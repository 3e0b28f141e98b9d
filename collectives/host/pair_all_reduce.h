// All-reduce between two members whose link has RoundTripBuffers.
//
// Each member sends the peer's part in round-trip buffers. The peer adds its own input, keeps the
// result, and writes a copy into the same buffer. A ring would send that copy through a second
// slot, whose cache lines must first be taken over from the core that last read them. Between
// distant cores, that takes most of a ring's time.
#pragma once

#include "absl/status/status.h"
#include "collectives/host/progress_engine.h"
#include "collectives/host/ring.h"

namespace ringmend {

// Gives the same bits as RunRing with both phases. It never calls Link::Lend.
absl::Status RunPairAllReduce(const Plan& plan, const Peer& peer, ProgressEngine& engine);

}  // namespace ringmend
