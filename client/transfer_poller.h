// One thread that waits for all of a group's asynchronous sends and receives to be matched. Only
// then does each take a thread of the scheduler, so pending ones need none.
#pragma once

#include <condition_variable>
#include <mutex>
#include <set>
#include <thread>

#include "client/backend.h"
#include "client/scheduler.h"

namespace ringmend {

// Thread-safe.
class TransferPoller {
 public:
  TransferPoller(Backend& backend, Scheduler& scheduler)
      : backend_(backend), scheduler_(scheduler) {}

  // For the `prepare` of Scheduler::Submit. It releases the call's queue once the call can run
  // without waiting for its peer. After an error it does so at once, and the call meets that error
  // again or waits on its own thread.
  void Post(const Call& call);
  // After the scheduler has become idle, and before destruction.
  void Join();

 private:
  void Poll();

  Backend& backend_;
  Scheduler& scheduler_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<Scheduler::QueueKey> waiting_;
  size_t posting_ = 0;  // How many of those the worker may not know of yet.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ringmend
