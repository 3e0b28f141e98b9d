// What one worker knows of every rank.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace ringmend {

struct PeerHealth {
  enum class Health : uint8_t {
    kOk,
    kUnprobed,  // By this worker; others do probe it.
    kSilent,    // For half the failure timeout.
    kAbsent,    // It has not joined, or is no longer a member.
    kLost,
    kFinished,
  };

  struct Entry {
    int rank = 0;
    std::string address;
    Health health = Health::kAbsent;
    std::string note;
    std::optional<absl::Duration> round_trip;
  };

  std::vector<Entry> ranks;
  uint64_t losses = 0;  // Under on-failure=continue, members that were left out for any reason.
};

}  // namespace ringmend
