// The waiters that want to look again whenever something arrives from a peer.
#pragma once

#include <set>

#include "absl/synchronization/mutex.h"
#include "collectives/base/waiter.h"

namespace ringmend {

// Thread-safe.
class WaitQueue {
 public:
  // Keeps a waiter in the crowd for as long as it lives.
  class Place {
   public:
    Place(WaitQueue& wait_queue, Waiter& waiter) : wait_queue_(wait_queue) {
      absl::MutexLock lock(&wait_queue_.mutex_);
      entry_ = wait_queue_.waiters_.insert(&waiter);
    }
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;
    ~Place() {
      absl::MutexLock lock(&wait_queue_.mutex_);
      wait_queue_.waiters_.erase(entry_);
    }

   private:
    WaitQueue& wait_queue_;
    std::multiset<Waiter*>::iterator entry_;
  };

  void Wake() {
    absl::MutexLock lock(&mutex_);
    for (Waiter* waiter : waiters_) waiter->Wake();
  }

  // Sleeps in `waiter` until `ready()`, which must be followed by a Wake when it turns true.
  template <typename Ready>
  absl::Status Await(Waiter& waiter, Ready ready) {
    const Place place(*this, waiter);
    while (!ready()) {
      if (absl::Status status = waiter.Sleep(); !status.ok()) return status;
    }
    return absl::OkStatus();
  }

 private:
  absl::Mutex mutex_;
  std::multiset<Waiter*> waiters_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
