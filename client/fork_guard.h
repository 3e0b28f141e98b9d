// A forked child has none of the library's threads, and must leave its parent's job alone.
#pragma once

#include <pthread.h>

#include <atomic>

#include "absl/status/status.h"

namespace ringmend {

// Remembers the process in which it was made.
class ForkGuard {
 public:
  bool here() const { return forks_ == Forks().load(std::memory_order_relaxed); }

  static absl::Status Elsewhere() {
    return absl::CancelledError(
        "a forked child cannot use Ringmend while it has its parent's group; "
        "make the call in the parent, or start the child with exec");
  }

 private:
  static std::atomic<int>& Forks() {
    static std::atomic<int> forks = pthread_atfork(nullptr, nullptr, [] { ++Forks(); });
    return forks;
  }

  int forks_ = Forks();
};

}  // namespace ringmend
