// Keeps gRPC's threads from calling into an object after it has begun to shut down.
#pragma once

#include <mutex>
#include <shared_mutex>

namespace ringmend {

class ShutdownGuard {
 public:
  // Runs `action` unless Close has been called, and says whether it did.
  template <typename Action>
  bool RunIfOpen(const Action& action) {
    const std::shared_lock lock(mutex_);
    if (!closed_) action();
    return !closed_;
  }

  // Waits for the actions that are running, and refuses later ones.
  void Close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }

 private:
  std::shared_mutex mutex_;
  bool closed_ = false;
};

}  // namespace ringmend
