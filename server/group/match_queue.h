// A worker's one mailbox: Envelopes from peers wait here until a call asks for them.
#pragma once

#include <algorithm>
#include <deque>
#include <span>

#include "absl/status/statusor.h"
#include "collectives/base/errors.h"
#include "server/control/messenger.h"
#include "server/transport/wait_queue.h"

namespace ringmend {

// Thread-safe.
class MatchQueue {
 public:
  struct Entry {
    int from = 0;
    Envelope envelope;
  };

  // Woken on each arrival. Calls that wait for other events from peers may use it too.
  WaitQueue& wait_queue() { return wait_queue_; }

  void Deliver(Entry entry) {
    {
      const MutexLock lock(mutex_);
      entries_.push_back(std::move(entry));
    }
    wait_queue_.Wake();
  }

  // Sleeps in `waiter` until one of `senders` (ascending) has posted an envelope with the kind,
  // channel and tag of `wanted`, and takes the oldest.
  absl::StatusOr<Entry> Await(const Envelope& wanted, std::span<const int> senders,
                              Waiter& waiter) {
    const auto matches = [&](const Entry& entry) {
      return entry.envelope.kind == wanted.kind && entry.envelope.channel == wanted.channel &&
             entry.envelope.tag == wanted.tag && std::ranges::binary_search(senders, entry.from);
    };
    Entry match;
    RINGMEND_TRY(wait_queue_.Await(waiter, [&] {
      const MutexLock lock(mutex_);
      const auto found = std::ranges::find_if(entries_, matches);
      if (found == entries_.end()) return false;
      match = std::move(*found);
      entries_.erase(found);
      return true;
    }));
    return match;
  }

 private:
  WaitQueue wait_queue_;
  Mutex mutex_;
  std::deque<Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
