// The waiters that want to look again whenever something arrives from a peer.
#pragma once

#include <set>

#include "absl/synchronization/mutex.h"
#include "collectives/waiter.h"

namespace ringmend {

// Thread-safe.
class Crowd {
 public:
  // Keeps a waiter in the crowd for as long as it lives.
  class Place {
   public:
    Place(Crowd& crowd, Waiter& waiter) : crowd_(crowd) {
      absl::MutexLock lock(&crowd_.mutex_);
      entry_ = crowd_.waiters_.insert(&waiter);
    }
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;
    ~Place() {
      absl::MutexLock lock(&crowd_.mutex_);
      crowd_.waiters_.erase(entry_);
    }

   private:
    Crowd& crowd_;
    std::multiset<Waiter*>::iterator entry_;
  };

  void Nudge() {
    absl::MutexLock lock(&mutex_);
    for (Waiter* waiter : waiters_) waiter->Nudge();
  }

  // Sleeps in `waiter` until `ready()`, which must be followed by a Nudge when it turns true.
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
