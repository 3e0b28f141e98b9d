// Which workers probe and gossip with each other. A worker's connections grow with the logarithm of
// the job's size.
#pragma once

#include <cstddef>
#include <functional>
#include <set>

namespace ringmend {

// The neighbours of position `own` among `size`: those a power of two away on a ring, and the
// nearest on each side, leaving out those that are not `present`. The relation is symmetric, and it
// connects all who are present. In a job of up to five, everyone is everyone's neighbour.
std::set<size_t> NeighboursOf(size_t own, size_t size, const std::function<bool(size_t)>& present);

}  // namespace ringmend
