#include "health/detector/monitor.h"

#include <pthread.h>

namespace ringmend {
namespace {

// Less than this is not worth waking the thread early for.
constexpr absl::Duration kSlack = absl::Microseconds(100);

}  // namespace

Monitor::Monitor(Identity self, DetectorOptions options, Hooks hooks)
    : hooks_(std::move(hooks)), detector_(self, options), thread_([this] { Run(); }) {}

void Monitor::Stop() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  work_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Monitor::Use(absl::FunctionRef<void(Detector&, absl::Duration now)> event) {
  mutex_.lock();
  const absl::Duration now = hooks_.clock();
  event(detector_, now);
  const absl::Duration wait = detector_.NextPoll();
  const bool is_urgent = wait == absl::ZeroDuration() || now + wait + kSlack < wake_at_;
  mutex_.unlock();
  if (is_urgent) work_.notify_one();
  progress_.notify_all();
}

bool Monitor::Flush(absl::Duration limit) {
  const MutexLock lock(mutex_);
  return progress_.wait_for(
      mutex_, absl::ToChronoNanoseconds(limit),
      [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return detector_.Flushed(); });
}

void Monitor::Run() {
  pthread_setname_np(pthread_self(), "ringmend-health");
  const MutexLock lock(mutex_);
  for (int64_t ticks = 0; !stopping_;) {
    const absl::Duration now = hooks_.clock();
    const std::vector<Probe> probes = detector_.Poll(now);
    const std::vector<Notice> notices = detector_.TakeNotices();
    const bool tick = std::exchange(ticks, detector_.ticks()) != detector_.ticks() && hooks_.tick &&
                      !detector_.members().empty();
    progress_.notify_all();
    if (probes.empty() && notices.empty() && !tick) {
      const absl::Duration wait = detector_.NextPoll();
      wake_at_ = now + wait;
      work_.wait_for(mutex_, absl::ToChronoNanoseconds(wait));
      continue;
    }
    mutex_.unlock();
    for (const Notice& notice : notices) hooks_.report(notice);
    for (const Probe& probe : probes) hooks_.send(probe);
    if (tick) hooks_.tick();
    mutex_.lock();
  }
}

}  // namespace ringmend
