// Works out which members of a group share a host, and how much data their links keep in flight.
#pragma once

#include <vector>

#include "collectives/host/algorithm_selector.h"
#include "server/config/settings.h"
#include "server/control/peer_directory.h"

namespace ringmend {

// `peers` must include every member. `shm` says whether members on one host have shm links.
Placement PlacementOf(const Members& members, const std::vector<PeerInfo>& peers,
                      const Settings& settings, bool shm);

}  // namespace ringmend
