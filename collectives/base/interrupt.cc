#include "collectives/base/interrupt.h"

#include "collectives/base/waiter.h"

namespace ringmend {
namespace {

thread_local bool (*thread_poll)() = nullptr;
thread_local absl::Duration next_poll;

}  // namespace

void SetInterruptPoll(bool (*poll)()) { thread_poll = poll; }

bool InterruptRequested() {
  if (thread_poll == nullptr) return false;
  const absl::Duration now = Uptime();
  if (now < next_poll) return false;
  // Short of the interval, so that a sleep of one interval always ends in a poll.
  next_poll = now + kInterruptInterval / 2;
  return thread_poll();
}

absl::Status Interrupted() { return absl::CancelledError("interrupted by a signal"); }

bool IsInterrupted(const absl::Status& status) { return status == Interrupted(); }

}  // namespace ringmend
