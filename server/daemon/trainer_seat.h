// The state of a daemon's one trainer, whether it uses the Unix socket or the gRPC service.
#pragma once

#include <condition_variable>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "collectives/base/waiter.h"
#include "server/config/settings.h"
#include "server/worker.h"

namespace ringmend {

// Thread-safe.
class TrainerSeat {
 public:
  explicit TrainerSeat(const Settings& settings) : settings_(settings) {}

  const Settings& settings() const { return settings_; }

  // Takes the seat, unless it has ever been taken or `texts` contradict the daemon's settings.
  absl::Status Claim(const SettingTexts& texts);
  // Nothing while the job is forming. If it is OK, worker() may be used.
  std::optional<absl::Status> joined() const;
  // Waits for that, for `limit` at most.
  std::optional<absl::Status> AwaitJoined(absl::Duration limit) const;
  Worker& worker() const;

  // The trainer is lost or wants out, and the other ranks are told `reason`. It has no effect once
  // the trainer has closed Worker::kWorld.
  void AbortWorker(const std::string& reason);
  // The trainer has gone, after closing or being lost, so the daemon may exit.
  void Release();

  // For the daemon.
  void SetWorker(Worker* worker);
  void SetJoined(absl::Status status);
  bool claimed() const;
  // Whether it has been released, after waiting `limit` at most for that.
  bool AwaitReleased(absl::Duration limit) const;
  // The same for the daemon's main thread. It returns early once `fd` is readable.
  bool AwaitReleasedOrReadable(int fd, absl::Duration longest);

 private:
  const Settings& settings_;
  Waiter waiter_{Waiter::Background()};
  mutable Mutex mutex_;
  mutable std::condition_variable_any changed_;
  Worker* worker_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::optional<std::string> abort_reason_ ABSL_GUARDED_BY(mutex_);  // Before there was a worker.
  std::optional<absl::Status> joined_ ABSL_GUARDED_BY(mutex_);
  bool claimed_ ABSL_GUARDED_BY(mutex_) = false;
  bool released_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ringmend
