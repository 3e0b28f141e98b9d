// The health thread.
#pragma once

#include <condition_variable>
#include <functional>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "collectives/base/mutex.h"
#include "health/detector/detector.h"

namespace ringmend {

// Drives a Detector on a thread of its own. Thread-safe.
class Monitor {
 public:
  // All but `clock` are called on that thread, with no lock held, and must not block.
  struct Hooks {
    std::function<absl::Duration()> clock;
    // The caller must pass the probe's reply or error to the detector, through Use.
    std::function<void(const Probe&)> send;
    std::function<void(const Notice&)> report;
    // If set, it is called once in each probe interval while there are members.
    std::function<void()> tick;
  };

  Monitor(Identity self, DetectorOptions options, Hooks hooks);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor() { Stop(); }

  // Ends the thread, after which no hook but the clock is called. Use goes on working.
  void Stop();

  // Runs `event` on the detector, under the lock. It is given the time.
  void Use(absl::FunctionRef<void(Detector&, absl::Duration now)> event);

  // Waits until the neighbours have all of the detector's notices. False if `limit` passed first.
  bool Flush(absl::Duration limit);

 private:
  void Run();

  const Hooks hooks_;
  Mutex mutex_;
  std::condition_variable_any work_;
  std::condition_variable_any progress_;
  Detector detector_ ABSL_GUARDED_BY(mutex_);
  absl::Duration wake_at_ ABSL_GUARDED_BY(mutex_);  // When the thread wakes unless notified.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ringmend
