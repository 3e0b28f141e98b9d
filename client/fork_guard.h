// Detects use in a forked child, which has none of the library's threads and must not disturb its
// parent's job.
#pragma once

#include <pthread.h>

#include <atomic>

#include "absl/status/status.h"

namespace ringmend {

// Remembers the process that constructed it, more cheaply than getpid() on each call would.
class ForkGuard {
 public:
  bool in_same_process() const {
    return fork_count_ == ForkCount().load(std::memory_order_relaxed);
  }

  static absl::Status ForkedChildError() {
    return absl::CancelledError(
        "a forked child cannot use Ringmend while it has its parent's group; "
        "make the call in the parent, or start the child with exec");
  }

 private:
  static std::atomic<int>& ForkCount() {
    static std::atomic<int> count = pthread_atfork(nullptr, nullptr, [] { ++ForkCount(); });
    return count;
  }

  int fork_count_ = ForkCount();
};

}  // namespace ringmend
