#include "client/transfer_poller.h"

#include "collectives/base/resources.h"

namespace ringmend {

void TransferPoller::Post(const Call& call) {
  const Scheduler::QueueKey key = Scheduler::KeyOf(call);
  std::unique_lock lock(mutex_);
  const absl::Status started = CatchExhaustion([&] {
    if (!thread_.joinable()) thread_ = std::thread([this] { Poll(); });
    waiting_.insert(key);
    return absl::OkStatus();
  });
  bool release = !started.ok();
  if (started.ok()) {
    ++posting_;
    lock.unlock();
    const absl::Status posted = backend_.PostTransfer(call);
    lock.lock();
    --posting_;
    release = !posted.ok() && waiting_.erase(key) > 0;
    changed_.notify_all();
  }
  lock.unlock();
  if (release) scheduler_.Release(key);
}

void TransferPoller::Poll() {
  Scheduler::MarkSchedulerThread();  // Release runs the call here if it cannot start a thread.
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || waiting_.size() > posting_; });
    if (stopping_) return;
    lock.unlock();
    const absl::StatusOr<std::vector<PendingTransfer>> matched = backend_.AwaitPostedTransfers();
    lock.lock();
    std::set<Scheduler::QueueKey> ready;
    if (!matched.ok()) ready.swap(waiting_);
    for (const PendingTransfer& transfer : matched.value_or(std::vector<PendingTransfer>())) {
      ready.insert(waiting_.extract({transfer.verb, transfer.peer, transfer.tag}));
    }
    lock.unlock();
    for (const Scheduler::QueueKey& key : ready) scheduler_.Release(key);
    lock.lock();
  }
}

void TransferPoller::Join() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return posting_ == 0; });
  stopping_ = true;
  changed_.notify_all();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

}  // namespace ringmend
