// What the workers of a job say about each other.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace ringmend {

// The order in which processes exit does not tell who failed first: a frozen rank never exits, and
// one that raises an exception leaves the job well before its interpreter has shut down. Workers
// know, and they log it. Their log reaches the launcher in both hostings, through any wrapper.
//
// Any thread may call it.
class JobEvents {
 public:
  // Takes lines of standard error. Those that no worker wrote are ignored.
  void Hear(absl::string_view text);

  // The first rank that a worker blamed.
  std::optional<int> culprit() const;

  // Whether workers went on waiting for `rank` to join after `moment`.
  bool AwaitedSince(int rank, absl::Time moment) const;

  // Whether a worker blamed `rank` after `moment`.
  bool BlamedSince(int rank, absl::Time moment) const;

  // Under on-failure=continue: whether the job has last made calls without `rank`, and how often it
  // has taken in a replacement for it.
  struct Standing {
    bool out = false;
    int admissions = 0;
  };
  Standing StandingOf(int rank) const;

 private:
  // One line might be old news that sat in a pipe, so it takes two, some time apart.
  struct Mentions {
    absl::Time latest = absl::InfinitePast();
    absl::Time previous = absl::InfinitePast();
  };

  mutable absl::Mutex mutex_;
  std::optional<int> culprit_ ABSL_GUARDED_BY(mutex_);
  std::map<int, absl::Time> blamed_ ABSL_GUARDED_BY(mutex_);
  // By rank and epoch: whether it came in or went out. Lines of different workers have no order.
  std::map<int, std::map<uint64_t, bool>> changes_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Mentions> awaited_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
