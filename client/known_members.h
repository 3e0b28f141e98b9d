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

// They change only as the caller collects outcomes, so ranks that run the same program see the same
// members at the same point of it. Thread-safe.
class KnownMembers {
 public:
  explicit KnownMembers(Members members) : members_(std::move(members)) {}

  Members members() const {
    const std::lock_guard lock(mutex_);
    return members_;
  }

  // Numbers a call as it is issued.
  uint64_t Issue() { return ++issued_; }

  // An outcome that is collected after a later call's changes nothing.
  void Collect(uint64_t call, const absl::StatusOr<Outcome>& outcome) {
    if (!outcome.ok() && !absl::IsUnavailable(outcome.status())) return;
    const std::lock_guard lock(mutex_);
    if (call <= collected_) return;
    collected_ = call;
    if (outcome.ok()) {
      members_ = outcome->members;
      return;
    }
    std::vector<int> left(members_.begin(), members_.end());
    for (const int rank : LostRanks(outcome.status())) std::erase(left, rank);
    members_ = Members(std::move(left));
  }

 private:
  std::atomic<uint64_t> issued_ = 0;
  mutable std::mutex mutex_;
  uint64_t collected_ = 0;
  Members members_;
};

}  // namespace ringmend
