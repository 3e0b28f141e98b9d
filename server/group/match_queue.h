// Pairs each send with a receive. The sender offers, and the receiver accepts with a ticket, which
// says when the data has its turn on their link.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "collectives/call.h"
#include "health/ids.h"

namespace ringmend {

// Thread-safe.
class MatchQueue {
 public:
  // The first byte of a letter.
  enum class Kind : uint8_t { kOffer = 'O', kAccept = 'A' };

  struct Envelope {
    Kind kind = Kind::kOffer;
    uint8_t padding[3] = {};
    int32_t tag = 0;
    GroupId group{};
    uint64_t ticket = 0;

    std::string AsLetter() const { return {reinterpret_cast<const char*>(this), sizeof *this}; }
  };
  struct Arrival {
    int from = 0;
    Envelope envelope;
  };

  // False if the letter is of another kind.
  bool Deliver(int from, const std::string& letter) {
    Arrival arrival{from};
    if (letter.size() != sizeof(Envelope)) return false;
    std::memcpy(&arrival.envelope, letter.data(), sizeof(Envelope));
    if (arrival.envelope.kind != Kind::kOffer && arrival.envelope.kind != Kind::kAccept)
      return false;
    absl::MutexLock lock(&mutex_);
    arrivals_.push_back(arrival);
    return true;
  }

  // The oldest that fits. `from` may be kAnySource.
  std::optional<Arrival> Take(Kind kind, GroupId group, int from, int tag) {
    absl::MutexLock lock(&mutex_);
    const auto found = std::ranges::find_if(arrivals_, [&](const Arrival& arrival) {
      return arrival.envelope.kind == kind && arrival.envelope.group == group &&
             arrival.envelope.tag == tag && (from == kAnySource || arrival.from == from);
    });
    if (found == arrivals_.end()) return std::nullopt;
    const Arrival arrival = *found;
    arrivals_.erase(found);
    return arrival;
  }

 private:
  absl::Mutex mutex_;
  std::deque<Arrival> arrivals_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
