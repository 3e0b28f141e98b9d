// What a call returns.
//
//   UNAVAILABLE          a needed rank died, froze, was cut off or had finished
//   FAILED_PRECONDITION  ranks disagree about a call or a setting
//   DEADLINE_EXCEEDED    live ranks never arrived
//   ABORTED              this rank is out of the job
//   INVALID_ARGUMENT     the call was refused before it began; the group is unharmed
//   CANCELLED            the group was closed, aborted or interrupted by its own process
#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"

namespace ringmend {

// Ranks in ascending order. Immutable, and cheap to copy.
class Members {
 public:
  using value_type = int;
  using const_iterator = std::vector<int>::const_iterator;

  Members() : Members(std::vector<int>()) {}
  explicit Members(std::vector<int> ranks)
      : ranks_(std::make_shared<const std::vector<int>>(std::move(ranks))) {}

  const_iterator begin() const { return ranks_->begin(); }
  const_iterator end() const { return ranks_->end(); }
  size_t size() const { return ranks_->size(); }
  int operator[](size_t index) const { return (*ranks_)[index]; }
  bool operator==(const Members& other) const { return *ranks_ == *other.ranks_; }

 private:
  std::shared_ptr<const std::vector<int>> ranks_;
};

struct Outcome {
  // The ranks that took part, and so whose input is in the result. For Recv, the sender alone.
  Members members;
};

// The ranks that `status` blames: lost ones for UNAVAILABLE, late ones for DEADLINE_EXCEEDED.
std::vector<int> LostRanks(const absl::Status& status);

}  // namespace ringmend
