// Closes groups on behalf of Work::OnDone callbacks, which cannot wait for their own group.
#pragma once

#include <functional>
#include <future>
#include <list>
#include <mutex>

#include "client/fork_guard.h"
#include "client/scheduler.h"

namespace ringmend {

// Thread-safe. The process waits for these threads when it exits, since they use objects that
// exiting destroys.
class ClosingThreads {
 public:
  static void Start(std::function<void()> close) {
    static ClosingThreads instance;
    const std::lock_guard lock(instance.mutex_);
    instance.threads_->remove_if([](const std::future<void>& thread) {
      return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    instance.threads_->push_back(std::async(std::launch::async, std::move(close)));
  }

 private:
  // A forked child has no such threads, and a callback that calls exit would wait for itself.
  ~ClosingThreads() {
    if (fork_guard_.in_same_process() && !Scheduler::OnSchedulerThread()) delete threads_;
  }

  const ForkGuard fork_guard_;
  std::mutex mutex_;
  std::list<std::future<void>>* const threads_ = new std::list<std::future<void>>;
};

}  // namespace ringmend
