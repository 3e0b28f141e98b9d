// Which ranks have closed which groups, and after how many calls.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "collectives/call.h"
#include "server/control/control.h"

namespace ringmend {

// Thread-safe.
class ClosedGroups {
 public:
  void Add(Rank rank, const Finish& finish) {
    absl::MutexLock lock(&mutex_);
    finishes_.emplace_back(ToInt(rank), finish);
  }

  // Those of `members` who closed `group` before `call`, in the order that this became known.
  std::vector<int> Before(GroupId group, Sequence call, const Members& members) const {
    std::vector<int> ranks;
    absl::MutexLock lock(&mutex_);
    for (const auto& [rank, finish] : finishes_) {
      const auto found = finish.completed.find(group);
      const bool listed = found != finish.completed.end();
      if ((listed || finish.all) && (listed ? found->second : Sequence{}) < call &&
          IndexOf(members, rank) >= 0 && std::ranges::count(ranks, rank) == 0) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

 private:
  mutable absl::Mutex mutex_;
  std::vector<std::pair<int, Finish>> finishes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
