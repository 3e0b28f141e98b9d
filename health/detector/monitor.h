// The health thread.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "health/detector/detector.h"

namespace ringmend {

// Drives a Detector on a thread of its own. Thread-safe.
class Monitor {
 public:
  // `send` and `report` are called on that thread, with no lock held, and must not block.
  struct Hooks {
    std::function<absl::Duration()> clock;
    // The probe's result has to reach the detector through Use.
    std::function<void(const Probe&)> send;
    std::function<void(const Notice&)> report;
  };

  Monitor(Identity self, DetectorOptions options, Hooks hooks);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor() { Stop(); }

  // Ends the thread, after which no hook but the clock is called. Use goes on working.
  void Stop();

  // Runs `event` on the detector, under the lock. It is given the time.
  void Use(absl::FunctionRef<void(Detector&, absl::Duration now)> event);

  // Waits until the detector's news is with its neighbours. False if `limit` passed first.
  bool Flush(absl::Duration limit);

 private:
  void Run();

  const Hooks hooks_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable progress_;
  Detector detector_;
  absl::Duration wake_at_;  // When the thread will next run unasked.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ringmend
