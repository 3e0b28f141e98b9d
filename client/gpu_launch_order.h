// Starts the GPU collectives of all of a job's groups in the order that they were issued. Each
// group has its own thread, and kernels that two ranks launch in opposite orders wait for each
// other.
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
  // A transfer runs on a stream of its own.
  static bool Apply(const Call& call) { return OnGpu(call) && !IsTransfer(call.verb); }

  // Takes the turn and the lane of collectives, if both are free. Pass must follow.
  bool TryEnter(Scheduler& scheduler) {
    const std::lock_guard lock(mutex_);
    if (serving_ != issued_ || !scheduler.TryEnter({})) return false;
    ++issued_;
    return true;
  }

  void Pass() {
    const std::lock_guard lock(mutex_);
    ++serving_;
    passed_.notify_all();
  }

  // Queues `call` for its turn. `then` gets its result, once the turn has passed on.
  template <typename Run, typename Then>
  absl::Status Submit(Scheduler& scheduler, Run call, Then then) {
    const std::lock_guard lock(mutex_);
    absl::Status status = scheduler.Submit(
        {}, [this, turn = issued_, call = std::move(call), then = std::move(then)] {
          Await(turn);
          const auto result = call();
          Pass();
          then(result);
        });
    if (status.ok()) ++issued_;
    return status;
  }

 private:
  // It is as bounded as the calls before it are.
  void Await(uint64_t turn) {
    std::unique_lock lock(mutex_);
    passed_.wait(lock, [&] { return serving_ == turn; });
  }

  std::mutex mutex_;
  std::condition_variable passed_;
  uint64_t issued_ = 0;
  uint64_t serving_ = 0;
};

}  // namespace ringmend
