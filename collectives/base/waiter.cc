#include "collectives/base/waiter.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "collectives/base/errors.h"
#include "collectives/base/interrupt.h"

namespace ringmend {

// Without an eventfd, nothing can end a sleep early, so sleeps are this short.
constexpr absl::Duration kSleepWithoutEventfd = absl::Milliseconds(5);

Waiter::Waiter(WaitCheck check)
    : check_(std::move(check)),
      eventfd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      longest_sleep_(kInterruptInterval) {
  if (eventfd_) return;
  Log(-1, absl::ErrnoToStatus(errno, "waits are slower, for lack of an eventfd").message());
  longest_sleep_ = kSleepWithoutEventfd;
}

Waiter::Waiter(Background /*tag*/) : Waiter() {
  if (eventfd_) longest_sleep_ = absl::Seconds(1);
}

void Waiter::Abort(absl::Status cause) {
  {
    const MutexLock lock(mutex_);
    cause_.Update(std::move(cause));
    aborted_.store(true, std::memory_order_release);
  }
  Wake();
}

absl::Status Waiter::status() const {
  const MutexLock lock(mutex_);
  return cause_;
}

void Waiter::Wake() { eventfd_write(eventfd_.get(), 1); }

absl::Status Waiter::Sleep(std::span<pollfd> fds, absl::Duration longest) {
  if (aborted()) return status();
  const absl::Duration now = Uptime();
  if (!since_) since_ = now;
  if (InterruptRequested()) return Interrupted();
  if (check_) {
    if (absl::Status checked = check_(now - *since_); !checked.ok()) return checked;
  }

  polled_.assign(fds.begin(), fds.end());
  polled_.push_back({.fd = eventfd_.get(), .events = POLLIN});
  const timespec limit =
      absl::ToTimespec(std::clamp(longest, absl::ZeroDuration(), longest_sleep_));
  ppoll(polled_.data(), polled_.size(), &limit, nullptr);
  std::copy(polled_.begin(), polled_.end() - 1, fds.begin());
  if (eventfd_t wakes = 0; polled_.back().revents != 0) eventfd_read(eventfd_.get(), &wakes);
  return aborted() ? status() : absl::OkStatus();
}

absl::Duration Uptime() {
  return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace ringmend
