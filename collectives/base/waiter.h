// The one place where a call sleeps, and so where it is aborted, interrupted and timed.
#pragma once

#include <poll.h>

#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "collectives/base/fd.h"

namespace ringmend {

// Abort, Wake, aborted and status are for any thread, and the rest for the one that waits.
class Waiter {
 public:
  // Is asked before each sleep, with the time since the first sleep after Restart. An error ends
  // the wait.
  using WaitCheck = std::function<absl::Status(absl::Duration waited)>;

  // For a thread that has no Ctrl-C to look for, and is woken by all that it waits for.
  struct Background {};

  explicit Waiter(WaitCheck check = nullptr);
  explicit Waiter(Background /*tag*/);

  // Fails this and every later wait. The first cause sticks.
  void Abort(absl::Status cause);
  bool aborted() const { return aborted_.load(std::memory_order_acquire); }
  absl::Status status() const;

  // Ends the current sleep, or else the next one.
  void Wake();

  void Restart() { since_.reset(); }

  // Sleeps until one of `fds` fires, until a nudge, or for `longest`, and never for more than a
  // tenth of a second (a second if drowsy). The caller then looks again at what it waits for. An
  // error is the abort's cause, the overseer's, or Interrupted().
  absl::Status Sleep(std::span<pollfd> fds = {}, absl::Duration longest = absl::InfiniteDuration());

 private:
  const WaitCheck check_;
  const Fd bell_;
  absl::Duration longest_sleep_;
  std::optional<absl::Duration> since_;
  std::vector<pollfd> polled_;

  mutable absl::Mutex mutex_;
  absl::Status cause_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> aborted_ = false;
};

// Time since some fixed moment. Unlike absl::Now, it does not jump when the date is set.
absl::Duration Uptime();

}  // namespace ringmend
