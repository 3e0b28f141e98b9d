#include "collectives/base/spinner.h"

#include <sched.h>

#include <algorithm>

namespace ringmend {
namespace {

// Longer than it takes to wake a peer. Otherwise each of two ranks would fall asleep while the
// other wakes up.
constexpr std::chrono::microseconds kMostSpinTime{300};
// A yield that lasts longer than this has let another thread run.
constexpr std::chrono::nanoseconds kLongestEmptyYield{1200};
constexpr int kSpinsPerYield = 64;

// Whether this thread's latest yield let another thread run.
thread_local bool core_is_shared = false;

void CpuRelax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

bool Spinner::Spin() {
  if (used_ > kMostSpinTime) return false;
  if (!core_is_shared && ++spins_ % kSpinsPerYield != 0) {
    CpuRelax();
    return true;
  }
  const Clock::time_point before = Clock::now();
  sched_yield();
  const Clock::time_point after = Clock::now();
  core_is_shared = after - before > kLongestEmptyYield;
  if (start_ != Clock::time_point()) used_ += before - start_;
  used_ += std::min<Clock::duration>(after - before, kLongestEmptyYield);
  start_ = after;
  return true;
}

}  // namespace ringmend
