// A ticket lock that launches the GPU collectives of all groups of a job in the order they were
// issued. Each group has its own thread, and NCCL deadlocks if two ranks launch kernels in opposite
// orders.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <utility>

#include "client/scheduler.h"
#include "collectives/nccl/gpu.h"

namespace ringmend {

// Thread-safe.
class GpuLaunchOrder {
 public:
  // Sends and receives are exempt: each runs on a stream of its own.
  static bool AppliesTo(const Call& call) { return OnGpu(call) && !IsTransfer(call.verb); }

  // For a call on the caller's thread: takes the next ticket and the scheduler's queue of
  // collectives, if neither needs a wait. FinishLaunch must follow.
  bool TryAcquire(Scheduler& scheduler) {
    const std::lock_guard lock(mutex_);
    if (current_ticket_ != next_ticket_ || !scheduler.TryAcquire({})) return false;
    ++next_ticket_;
    return true;
  }

  // The same without the queue, for a call that is launched ahead of those in it.
  bool TryAcquire() {
    const std::lock_guard lock(mutex_);
    if (current_ticket_ != next_ticket_) return false;
    ++next_ticket_;
    return true;
  }

  void FinishLaunch() {
    const std::lock_guard lock(mutex_);
    ++current_ticket_;
    ticket_changed_.notify_all();
  }

  // Queues `call` behind all earlier tickets. `then` gets its result after the lock is released.
  template <typename Run, typename Then>
  absl::Status Submit(Scheduler& scheduler, Run call, Then then) {
    const std::lock_guard lock(mutex_);
    absl::Status status = scheduler.Submit(
        {}, [this, ticket = next_ticket_, call = std::move(call), then = std::move(then)] {
          WaitForTicket(ticket);
          const auto result = call();
          FinishLaunch();
          then(result);
        });
    if (status.ok()) ++next_ticket_;
    return status;
  }

 private:
  // Needs no timeout, because each of the earlier calls has one.
  void WaitForTicket(uint64_t ticket) {
    std::unique_lock lock(mutex_);
    ticket_changed_.wait(lock, [&] { return current_ticket_ == ticket; });
  }

  std::mutex mutex_;
  std::condition_variable ticket_changed_;
  uint64_t next_ticket_ = 0;
  uint64_t current_ticket_ = 0;
};

}  // namespace ringmend
