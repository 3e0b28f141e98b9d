// The place of a daemon's one trainer, whichever way that trainer has come.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "collectives/base/waiter.h"
#include "server/config/settings.h"
#include "server/worker.h"

namespace ringmend {

// Thread-safe.
class TrainerSlot {
 public:
  explicit TrainerSlot(const Settings& settings) : settings_(settings) {}

  const Settings& settings() const { return settings_; }

  // Takes the seat, unless it has ever been taken or `texts` contradict the daemon's settings.
  absl::Status Claim(const SettingTexts& texts);
  // Nothing while the job is forming. If it is OK, worker() may be used.
  std::optional<absl::Status> joined() const;
  // Waits for that, for `patience` at most.
  std::optional<absl::Status> AwaitJoined(absl::Duration patience) const;
  Worker& worker() const;

  // The trainer is lost or wants out, and the other ranks are told `reason`. It has no effect once
  // the trainer has closed Worker::kWorld.
  void Lose(const std::string& reason);
  // The trainer has gone, after closing or being lost, so the daemon may exit.
  void Vacate();

  // For the daemon.
  void SetWorker(Worker* worker);
  void SetJoined(absl::Status status);
  bool claimed() const;
  // Whether it is vacant, after waiting `patience` at most for that.
  bool AwaitVacated(absl::Duration patience) const;
  // The same for one thread alone, which may wake early, and does once `fd` can be read.
  bool Doze(int fd, absl::Duration longest);

 private:
  const Settings& settings_;
  Waiter bell_{Waiter::Background()};
  mutable absl::Mutex mutex_;
  Worker* worker_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::optional<std::string> lost_ ABSL_GUARDED_BY(mutex_);  // Before there was a worker.
  std::optional<absl::Status> joined_ ABSL_GUARDED_BY(mutex_);
  bool claimed_ ABSL_GUARDED_BY(mutex_) = false;
  bool vacated_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ringmend
