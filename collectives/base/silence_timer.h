// Measures how long a peer has been silent. Time for which this process did not run (it was
// stopped, swapped out or starved) is left out, because it could not have heard the peer then.
#pragma once

#include <algorithm>
#include <optional>

#include "absl/time/time.h"

namespace ringmend {

// It reads no clock itself, so a simulation can drive it. Not thread-safe.
class SilenceTimer {
 public:
  // Adds the time since the previous call to elapsed(), but at most `longest`, which is about how
  // long the caller meant to sleep. Returns the time that really passed.
  absl::Duration Advance(absl::Duration now, absl::Duration longest) {
    const absl::Duration gap = now - last_.value_or(now);
    last_ = now;
    elapsed_ += std::min(gap, longest);
    return gap;
  }

  void Reset() { elapsed_ = absl::ZeroDuration(); }
  absl::Duration elapsed() const { return elapsed_; }

 private:
  absl::Duration elapsed_;
  std::optional<absl::Duration> last_;
};

}  // namespace ringmend
