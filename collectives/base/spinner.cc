#include "collectives/base/spinner.h"

#include <sched.h>

#include <algorithm>

namespace ringmend {
namespace {

using std::chrono::microseconds;

constexpr microseconds kMostSpinTimeWithoutYielding{50};
// A longer yield has let another thread run.
constexpr std::chrono::nanoseconds kLongestEmptyYield{1000};
// A longer yield has lost the core for a time slice. No yield follows for a multiple of that time,
// which bounds the share of the time that is lost so.
constexpr microseconds kLongestBriefYield{1500};
constexpr int kBackOffFactor = 10;
constexpr microseconds kLongestBackOff{50'000};
constexpr int kSpinsPerYield = 64;
// How often one wait lets other threads run before it sleeps.
constexpr int kMostSwitches = 30;

// What this thread has learnt from its yields.
thread_local bool core_is_shared = false;
thread_local std::chrono::steady_clock::time_point no_yield_before;

void CpuRelax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

bool Spinner::Spin() {
  if (over_) return false;
  if (!core_is_shared && ++spins_ % kSpinsPerYield != 0) {
    CpuRelax();
    return true;
  }
  const Clock::time_point now = Clock::now();
  if (counted_ != Clock::time_point()) used_ += now - counted_;
  counted_ = now;
  if (now < no_yield_before) {
    over_ = core_is_shared || used_ > kMostSpinTimeWithoutYielding;
    return !over_;
  }
  Yield(now);
  over_ = used_ > limit_;
  return true;
}

void Spinner::Yield(Clock::time_point now) {
  sched_yield();
  counted_ = Clock::now();
  const Clock::duration took = counted_ - now;
  used_ += took > kLongestEmptyYield ? limit_ / kMostSwitches : took;
  if (took <= kLongestBriefYield) {
    core_is_shared = took > kLongestEmptyYield;
  } else {
    no_yield_before = counted_ + std::min<Clock::duration>(kBackOffFactor * took, kLongestBackOff);
  }
}

}  // namespace ringmend
