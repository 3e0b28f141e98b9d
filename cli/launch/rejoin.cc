#include "cli/launch/rejoin.h"

#include <atomic>

#include "collectives/base/interrupt.h"

namespace ringmend {
namespace {

// An interrupt poll is a plain function, so this cannot be a member.
std::atomic<bool> cancelled = false;

}  // namespace

RejoinRendezvous::~RejoinRendezvous() { cancelled = true; }

void RejoinRendezvous::Update(const JobEvents& events) {
  const absl::Duration now = Uptime();
  const bool needed = SomeNodeIsLost(events);
  if (needed) last_needed_ = now;
  if (!meeting_.valid()) {
    if (!needed || now < next_start_) return;
    cancelled = false;
    meeting_ = std::async(std::launch::async, [this] {
      SetInterruptPoll([] { return cancelled.load(); });
      // The job goes on meanwhile, so it must not say that it waits.
      return job_.Meet(job_.settings().join_timeout, /*is_quiet=*/true);
    });
  } else if (meeting_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    const absl::StatusOr<AddressTable> addresses = meeting_.get();
    if (addresses.ok()) job_.SetAddresses(*addresses);
    // After a success, the node's ranks count as lost until they have started and been admitted.
    next_start_ = now + (addresses.ok() ? kReportTime : kLingerTime);
  } else if (now > last_needed_ + kLingerTime) {
    // The delay lets this node fetch the new addresses even if the admission came first.
    cancelled = true;
  }
}

bool RejoinRendezvous::SomeNodeIsLost(const JobEvents& events) const {
  int rank = 0;
  for (int node = 0; node < job_.placement().nodes; ++node) {
    bool lost = node != job_.placement().node_rank;
    for (const int end = rank + job_.RanksOn(node); rank < end; ++rank) {
      lost = lost && events.MembershipOf(rank).removed;
    }
    if (lost) return true;
  }
  return false;
}

}  // namespace ringmend
