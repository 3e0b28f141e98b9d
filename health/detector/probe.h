// What a probe carries, and what comes back.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "health/ids.h"

namespace ringmend {

// One life of one rank.
struct Identity {
  Rank rank{};
  Incarnation incarnation{};

  friend auto operator<=>(const Identity&, const Identity&) = default;
};

// A piece of news. Only the detector's driver looks inside `body`.
struct Notice {
  enum class Kind : uint8_t {
    kLost,    // `subject` is lost, and `body` says what was seen.
    kLeft,    // `subject` has finished.
    kClosed,  // `subject` has closed groups, for the `number`th time.
    kFailed,  // The group `number` has failed. There is no subject.
  };

  Kind kind = Kind::kLost;
  Identity subject;
  uint64_t number = 0;
  std::string body;
};

struct Probe {
  Identity from;
  Identity to;
  std::vector<Notice> news;      // Oldest first.
  std::vector<Identity> doubts;  // Those that the sender has not heard from for a while.
};

// How long ago a witness last heard from one of a probe's doubts.
struct Sighting {
  Identity of;
  absl::Duration age;
};

struct Answer {
  std::vector<Sighting> sightings;
  bool leaving = false;   // The callee may exit before it has passed the probe's news on.
  std::string dismissal;  // If not empty, the caller was declared lost for this reason.
};

// Why a probe got no answer.
struct Miss {
  bool conclusive = false;  // The address works, and the worker is no longer behind it.
  std::string what;
};

}  // namespace ringmend
