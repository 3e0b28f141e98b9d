// All-reduce between two members whose link has trays.
//
// A member sends the other's part on trays. The other adds its own input, keeps the result, and
// leaves a copy on the tray. A ring would send that copy through a second slot, whose cache lines
// must first be won back from the core that last read them. Between distant cores that is most of
// a ring's time.
#pragma once

#include "absl/status/status.h"
#include "collectives/host/progress_engine.h"
#include "collectives/host/ring.h"

namespace ringmend {

// Gives the same bits as RunRing does with both phases. It lends nothing.
absl::Status RunPairAllReduce(const Plan& plan, const Peer& peer, ProgressEngine& engine);

}  // namespace ringmend
