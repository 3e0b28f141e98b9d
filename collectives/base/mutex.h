// A std::mutex that Clang's -Wthread-safety can check. Unlike Debian's prebuilt absl::Mutex it is
// visible to ThreadSanitizer, and records no stack trace when it is locked. Wait on it with a
// std::condition_variable_any. docs/architecture.md has the lock order.
#pragma once

#include <mutex>

#include "absl/base/thread_annotations.h"

namespace ringmend {

class ABSL_LOCKABLE Mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : lock_(mutex) {}
  ~MutexLock() ABSL_UNLOCK_FUNCTION() = default;

 private:
  const std::lock_guard<Mutex> lock_;
};

}  // namespace ringmend
