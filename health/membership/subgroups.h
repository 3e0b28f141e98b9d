// The commit state of the subgroups that one member is in, under on-failure=continue.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "health/membership/commit.h"

namespace ringmend {

// Members make a subgroup without waiting for each other, so a decision can concern a subgroup that
// this worker has not made yet. Its state then starts with that decision.
class Subgroups {
 public:
  // `is_closed` tells a subgroup that this worker has closed from one that it has yet to make.
  Subgroups(Rank self, std::function<bool(GroupId)> is_closed)
      : self_(self), is_closed_(std::move(is_closed)) {}

  // Its members are the job's members with one of `ranks` (ascending) that joined in the epoch
  // `joined_by` or before. `view` is null during a view change, and it then starts with the next.
  void Open(GroupId id, std::vector<Rank> ranks, Epoch joined_by, const View* view);
  void Close(GroupId id) { entries_.erase(id); }
  void Clear() { entries_.clear(); }

  bool Has(GroupId id) const { return entries_.contains(id); }
  // Null if the subgroup is not open, or has not started.
  Commit* Find(GroupId id);
  bool AnyInterrupted() const;

  std::vector<SubgroupReport> Stop();
  // Restarts the subgroups that `next` lists, and lets the others go on.
  void Install(const View& next);

 private:
  struct Entry {
    std::vector<Rank> ranks;
    Epoch joined_by{};
    std::optional<Commit> commit;
  };

  void Start(GroupId id, const View& view);

  const Rank self_;
  const std::function<bool(GroupId)> is_closed_;
  std::map<GroupId, Entry> entries_;
};

}  // namespace ringmend
