// Keeps gRPC's threads, which may outlast an object, from calling into it.
#pragma once

#include <mutex>
#include <shared_mutex>

namespace ringmend {

class ShutdownGuard {
 public:
  // Runs `action` unless the gate has closed, and says whether it did.
  template <typename Action>
  bool Pass(const Action& action) {
    const std::shared_lock lock(mutex_);
    if (!closed_) action();
    return !closed_;
  }

  // Waits for the actions that are running.
  void Close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }

 private:
  std::shared_mutex mutex_;
  bool closed_ = false;
};

}  // namespace ringmend
