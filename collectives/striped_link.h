// One link over several, for networks that limit each connection.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/link.h"

namespace ringmend {

// In each direction, the streams take turns to carry this many bytes. So a byte's position decides
// its stream, and no header is needed.
inline constexpr size_t kStripeBytes = size_t{32} << 10;

// Both ends must list `streams` in the same order. The link lends no memory. It fails only for lack
// of a descriptor.
absl::StatusOr<std::unique_ptr<Link>> NewStripedLink(std::vector<std::unique_ptr<Link>> streams);

}  // namespace ringmend
