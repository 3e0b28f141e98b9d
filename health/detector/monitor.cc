#include "health/detector/monitor.h"

#include <pthread.h>

#include <vector>

namespace ringmend {
namespace {

// Less than this is not worth waking the thread early for.
constexpr absl::Duration kSlack = absl::Microseconds(100);

}  // namespace

Monitor::Monitor(Identity self, DetectorOptions options, Hooks hooks)
    : hooks_(std::move(hooks)), detector_(self, options), thread_([this] { Run(); }) {}

void Monitor::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Monitor::Use(absl::FunctionRef<void(Detector&, absl::Duration now)> event) {
  std::unique_lock lock(mutex_);
  const absl::Duration now = hooks_.clock();
  event(detector_, now);
  const absl::Duration wait = detector_.NextPoll();
  const bool is_urgent = wait == absl::ZeroDuration() || now + wait + kSlack < wake_at_;
  lock.unlock();
  if (is_urgent) work_.notify_one();
  progress_.notify_all();
}

bool Monitor::Flush(absl::Duration limit) {
  std::unique_lock lock(mutex_);
  return progress_.wait_for(lock, absl::ToChronoNanoseconds(limit),
                            [this] { return detector_.Flushed(); });
}

void Monitor::Run() {
  pthread_setname_np(pthread_self(), "ringmend-health");
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const absl::Duration now = hooks_.clock();
    const std::vector<Probe> probes = detector_.Poll(now);
    const std::vector<Notice> news = detector_.TakeNews();
    progress_.notify_all();
    if (probes.empty() && news.empty()) {
      const absl::Duration wait = detector_.NextPoll();
      wake_at_ = now + wait;
      work_.wait_for(lock, absl::ToChronoNanoseconds(wait));
      continue;
    }
    lock.unlock();
    for (const Notice& notice : news) hooks_.report(notice);
    for (const Probe& probe : probes) hooks_.send(probe);
    lock.lock();
  }
}

}  // namespace ringmend
