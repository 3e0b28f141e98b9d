// Like a condition variable, for threads that sleep in a Waiter.
#pragma once

#include <set>

#include "collectives/base/errors.h"
#include "collectives/base/waiter.h"

namespace ringmend {

// Thread-safe.
class WaitQueue {
 public:
  // Keeps a waiter in the queue for as long as it lives.
  class Registration {
   public:
    Registration(WaitQueue& queue, Waiter& waiter) : queue_(queue) {
      const MutexLock lock(queue_.mutex_);
      entry_ = queue_.waiters_.insert(&waiter);
    }
    Registration(const Registration&) = delete;
    Registration& operator=(const Registration&) = delete;
    ~Registration() {
      const MutexLock lock(queue_.mutex_);
      queue_.waiters_.erase(entry_);
    }

   private:
    WaitQueue& queue_;
    std::multiset<Waiter*>::iterator entry_;
  };

  // Wakes all registered waiters.
  void Wake() {
    const MutexLock lock(mutex_);
    for (Waiter* waiter : waiters_) waiter->Wake();
  }

  // Sleeps in `waiter` until `ready()`. Whoever makes that true must call Wake afterwards.
  template <typename Ready>
  absl::Status Await(Waiter& waiter, Ready ready) {
    const Registration registration(*this, waiter);
    while (!ready()) RINGMEND_TRY(waiter.Sleep());
    return absl::OkStatus();
  }

 private:
  Mutex mutex_;
  std::multiset<Waiter*> waiters_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
