// Lets a language runtime end a blocking call on Ctrl-C, since the library handles no signals.
#pragma once

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace ringmend {

inline constexpr absl::Duration kInterruptInterval = absl::Milliseconds(100);

// While the calling thread is blocked in the library, with no lock held, `poll` runs on it about
// once an interval. If it returns true, the rank leaves the job and the call fails with CANCELLED.
// It is set for the calling thread alone; null unsets it.
void SetInterruptPoll(bool (*poll)());

// Runs this thread's poll, if it is due.
bool InterruptRequested();

absl::Status Interrupted();
bool IsInterrupted(const absl::Status& status);

}  // namespace ringmend
