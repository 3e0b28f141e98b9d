// Numbers the subgroups that a worker makes, and knows which of them it has closed.
#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <set>

#include "collectives/base/mutex.h"
#include "health/ids.h"

namespace ringmend {

// Subgroups of the same parent and members form a series, whose ids are consecutive. So closed
// subgroups take no memory of their own. Thread-safe.
class SubgroupIds {
 public:
  // `series` is a hash of the parent and the members.
  GroupId Open(uint64_t series) {
    const MutexLock lock(mutex_);
    return *open_.insert(GroupId{series + made_[series]++}).first;
  }

  void Close(GroupId id) {
    const MutexLock lock(mutex_);
    open_.erase(id);
  }

  bool IsClosed(GroupId id) const {
    const auto number = static_cast<uint64_t>(id);
    const MutexLock lock(mutex_);
    const auto after = made_.upper_bound(number);
    if (after == made_.begin()) return false;
    const auto [series, count] = *std::prev(after);
    return number - series < count && !open_.contains(id);
  }

 private:
  mutable Mutex mutex_;
  std::map<uint64_t, uint64_t> made_ ABSL_GUARDED_BY(mutex_);  // By series.
  std::set<GroupId> open_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
