// The members of a group as its caller knows them under on-failure=continue.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "ringmend/outcome.h"

namespace ringmend {

// They change only when a blocking call or Work::Wait returns, so ranks that run the same program
// see the same members at the same line. Thread-safe.
class KnownMembers {
 public:
  // `possible` are the ranks that the group has had or could have.
  KnownMembers(Members members, Members possible)
      : possible_(std::move(possible)), members_(std::move(members)) {}

  bool IsPossible(int rank) const { return std::ranges::binary_search(possible_, rank); }

  Members members() const {
    const std::lock_guard lock(mutex_);
    return members_;
  }

  // Numbers the collectives in the order they are issued.
  uint64_t NextSequence() { return ++last_issued_; }

  // Applies the outcome of a call, unless that of a later call has already been applied.
  void Update(uint64_t sequence, const absl::StatusOr<Outcome>& outcome) {
    if (!outcome.ok() && !absl::IsUnavailable(outcome.status())) return;
    const std::lock_guard lock(mutex_);
    if (sequence <= latest_sequence_) return;
    latest_sequence_ = sequence;
    if (outcome.ok()) {
      members_ = outcome->members;
      return;
    }
    std::vector<int> survivors(members_.begin(), members_.end());
    for (const int rank : LostRanks(outcome.status())) std::erase(survivors, rank);
    members_ = Members(std::move(survivors));
  }

 private:
  const Members possible_;
  std::atomic<uint64_t> last_issued_ = 0;
  mutable std::mutex mutex_;
  uint64_t latest_sequence_ = 0;
  Members members_;
};

}  // namespace ringmend
