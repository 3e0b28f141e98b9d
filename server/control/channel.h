// Names a link, the same at both of its ends.
#pragma once

#include <compare>
#include <cstdint>

#include "health/ids.h"

namespace ringmend {

struct Channel {
  // Numbers below this are epochs, and name the links of collectives. The others name those of
  // send and recv, and of state handoff.
  static constexpr uint64_t kFirstTransfer = uint64_t{1} << 63;

  GroupId group{};
  uint64_t number = 0;

  friend auto operator<=>(const Channel&, const Channel&) = default;
};

}  // namespace ringmend
