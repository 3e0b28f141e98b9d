// Every blocking wait of a call sleeps in a Waiter. So this is where a call notices an abort,
// Ctrl-C and its timeout.
#pragma once

#include <poll.h>

#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/base/fd.h"
#include "collectives/base/mutex.h"

namespace ringmend {

// Any thread may call Abort, Wake, aborted and status. The rest are for the one thread that waits.
class Waiter {
 public:
  // Runs before each sleep, and is given the time since the first sleep after Restart. If it
  // returns an error, Sleep returns that error.
  using WaitCheck = std::function<absl::Status(absl::Duration waited)>;

  // Selects longer sleeps, for a background thread that need not poll for Ctrl-C.
  struct Background {};

  explicit Waiter(WaitCheck check = nullptr);
  explicit Waiter(Background /*tag*/);

  // Fails the current sleep and every later one. Only the first cause is kept.
  void Abort(absl::Status cause);
  bool aborted() const { return aborted_.load(std::memory_order_acquire); }
  absl::Status status() const;

  // Ends the current sleep, or else the next one.
  void Wake();

  // Sets the time that the WaitCheck is given back to zero.
  void Restart() { since_.reset(); }

  // Sleeps until one of `fds` is ready, until Wake, or for `longest`, and never for more than a
  // tenth of a second (a second in the background). The caller must then test its condition again.
  // An error is the abort's cause, the WaitCheck's error, or Interrupted().
  absl::Status Sleep(std::span<pollfd> fds = {}, absl::Duration longest = absl::InfiniteDuration());

 private:
  const WaitCheck check_;
  const Fd eventfd_;
  absl::Duration longest_sleep_;
  std::optional<absl::Duration> since_;
  std::vector<pollfd> polled_;

  mutable Mutex mutex_;
  absl::Status cause_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> aborted_ = false;
};

// Monotonic time. Unlike absl::Now, it does not jump when the date is set.
absl::Duration Uptime();

}  // namespace ringmend
