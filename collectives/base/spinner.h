// Busy-waiting before a sleep, for a peer that is expected within microseconds.
#pragma once

#include <chrono>

namespace ringmend {

// One wait. It keeps the core only while no other thread wants it, which it learns from how long
// its own yields take. So it suits ranks that are bound to a core each and ranks that outnumber the
// cores alike.
class Spinner {
 public:
  // Pauses for a moment, after which the caller tests its condition again. Returns false, without
  // a pause, once the caller should sleep instead.
  bool Spin();

 private:
  using Clock = std::chrono::steady_clock;

  int spins_ = 0;
  Clock::time_point start_;
  Clock::duration used_{};  // The processor time that this wait has taken from the other threads.
};

}  // namespace ringmend
