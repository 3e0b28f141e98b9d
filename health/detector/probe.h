// The messages of the failure detector.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "health/ids.h"

namespace ringmend {

// An event that is gossiped to every worker. The detector does not interpret `body`.
struct Notice {
  enum class Kind : uint8_t {
    kLost,    // `subject` is lost, and `body` says what was observed.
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
  std::vector<Notice> notices;     // Oldest first.
  std::vector<Identity> suspects;  // Silent workers, of which the sender asks for a LastHeard.
};

// How long ago the receiver of a probe last heard from one of its suspects.
struct LastHeard {
  Identity of;
  absl::Duration age;
};

struct ProbeReply {
  std::vector<LastHeard> last_heard;
  bool leaving = false;  // The replier may exit before it has passed the probe's notices on.
  std::string eviction;  // If not empty, the prober has been declared lost for this reason.
};

// Why a probe got no reply.
struct ProbeError {
  bool conclusive = false;  // The host answered, and the worker is no longer at that port.
  std::string what;
};

}  // namespace ringmend
