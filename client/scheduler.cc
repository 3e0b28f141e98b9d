#include "client/scheduler.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace ringmend {
namespace {

thread_local bool on_own_thread = false;

}  // namespace

bool Scheduler::OnOwnThread() { return on_own_thread; }

bool Scheduler::TryEnter(const Lane& lane) {
  const std::lock_guard lock(mutex_);
  if (closed_ || IsFull(lane)) return false;
  if (std::exchange(lanes_[lane].busy, true)) return false;
  ++busy_lanes_;
  return true;
}

void Scheduler::Leave(const Lane& lane) {
  const std::lock_guard lock(mutex_);
  const auto entry = lanes_.find(lane);
  if (entry->second.tasks.empty()) {
    Retire(entry);
  } else {
    Dispatch(entry);
  }
}

absl::Status Scheduler::Submit(const Lane& lane, std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  if (closed_) return absl::CancelledError("the group is closed");
  if (IsFull(lane)) {
    return absl::InvalidArgumentError(
        absl::StrCat("sends and receives are pending for the limit of ", kMostLanes,
                     " different peers and tags"));
  }
  const Entry entry = lanes_.try_emplace(lane).first;
  if (entry->second.tasks.size() == kMostQueued) {
    return absl::InvalidArgumentError(
        absl::StrCat("the limit of ", kMostQueued, " pending calls is reached; wait for some"));
  }
  entry->second.tasks.push_back(std::move(task));
  if (!std::exchange(entry->second.busy, true)) {
    ++busy_lanes_;
    Dispatch(entry);
  }
  return absl::OkStatus();
}

void Scheduler::Dispatch(Entry entry) {
  ready_.push_back(entry);
  if (ready_.size() <= spare_threads_) return work_.notify_one();
  ++spare_threads_;
  threads_.emplace_back([this] { Serve(); });
}

void Scheduler::Retire(Entry entry) {
  entry->second.busy = false;
  if (entry->first != Lane{}) lanes_.erase(entry);
  if (--busy_lanes_ == 0 && closed_) idle_.notify_all();
}

void Scheduler::Serve() {
  on_own_thread = true;
  std::unique_lock lock(mutex_);
  for (;;) {
    work_.wait(lock, [this] { return ending_ || !ready_.empty(); });
    if (ending_) return;
    const Entry entry = ready_.front();
    ready_.pop_front();
    --spare_threads_;
    for (auto& tasks = entry->second.tasks; !tasks.empty();) {
      std::function<void()> task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
    }
    ++spare_threads_;
    Retire(entry);
  }
}

bool Scheduler::Close(absl::Duration patience) {
  std::unique_lock lock(mutex_);
  closed_ = true;
  return idle_.wait_for(lock, absl::ToChronoNanoseconds(patience),
                        [this] { return busy_lanes_ == 0; });
}

void Scheduler::Join() {
  std::unique_lock lock(mutex_);
  ending_ = true;
  std::vector<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  work_.notify_all();
  for (std::thread& thread : threads) thread.join();
}

}  // namespace ringmend
