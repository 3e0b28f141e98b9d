// What a member knows of the workers that want to join: their ranks, and whom to admit next.
#pragma once

#include <map>
#include <vector>

#include "health/membership/view.h"

namespace ringmend {

// Those of `learners` whose failure domain is whole once they have joined the members of `view`.
std::vector<Member> CompletingDomains(const View& view, std::vector<Member> learners);

class WaitingLearners {
 public:
  explicit WaitingLearners(int timeout_ticks) : timeout_ticks_(timeout_ticks) {}

  // It has been heard from. Of two that are `ready` and claim one rank, the first keeps it.
  void Add(const Member& learner, bool ready);
  void Remove(const Member& learner);
  void Tick();

  // Those to admit to `view` in one decision.
  std::vector<Member> For(const View& view) const;

  // Holds the lowest `count` free ranks below `limit` for workers that will start within `ticks`.
  // Whole domains are preferred. If too few are free, it holds none and returns those that are.
  std::vector<Rank> Reserve(const View& view, int count, int limit, int ticks);

 private:
  struct Entry {
    Member learner;
    int silent = 0;
  };

  const int timeout_ticks_;
  std::map<Rank, Entry> ready_;
  std::map<Rank, int> reserved_;  // For how many more ticks each rank is held.
};

}  // namespace ringmend
