// Runs a group's calls in order within each lane, and lanes beside one another.
#pragma once

#include <compare>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/call.h"

namespace ringmend {

// Thread-safe. Threads are started as lanes need them.
class Scheduler {
 public:
  static constexpr size_t kMostLanes = 256;
  static constexpr size_t kMostQueued = size_t{1} << 16;

  // All collectives share a lane. Transfers share one if they agree in direction, peer and tag.
  struct Lane {
    Verb verb = Verb::kBarrier;
    int peer = 0;
    int tag = 0;

    friend auto operator<=>(const Lane&, const Lane&) = default;
  };
  static Lane LaneOf(const Call& call) {
    return IsTransfer(call.verb) ? Lane{call.verb, call.root, call.tag} : Lane{};
  }

  // Takes a lane for the calling thread, if it is idle. Leave must follow.
  bool TryEnter(const Lane& lane);
  void Leave(const Lane& lane);

  // Fails if it is closed or full.
  absl::Status Submit(const Lane& lane, std::function<void()> task);

  // Refuses further calls, and says whether all lanes were idle within `patience`.
  bool Close(absl::Duration patience);
  // Ends the threads, after that. It must precede destruction.
  void Join();

  // Whether the calling thread is one of some scheduler's.
  static bool OnOwnThread();

 private:
  struct Queue {
    bool busy = false;
    std::deque<std::function<void()>> tasks;
  };
  using Entry = std::map<Lane, Queue>::iterator;

  bool IsFull(const Lane& lane) const {
    return lanes_.size() > kMostLanes && !lanes_.contains(lane);
  }
  void Dispatch(Entry entry);
  void Retire(Entry entry);
  void Serve();

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable idle_;
  // That of the collectives is always here, so that entering it allocates nothing.
  std::map<Lane, Queue> lanes_ = {{Lane{}, Queue{}}};
  std::deque<Entry> ready_;
  std::vector<std::thread> threads_;
  size_t spare_threads_ = 0;
  size_t busy_lanes_ = 0;
  bool closed_ = false;
  bool ending_ = false;
};

}  // namespace ringmend
