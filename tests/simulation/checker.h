// Checks all that workers decide and return against the promises of on-failure=continue.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "health/membership/commit.h"
#include "health/membership/view.h"

namespace ringmend::simulation {

// What `member` puts into `call`.
uint64_t InputOf(const Member& member, Sequence call);

// Every fourth call is a sync, and the others are sums in place. One sum in three needs the very
// members that its caller knew, as an all_gather does.
bool IsSync(Sequence call);
bool NeedsIssuedMembers(Sequence call);

class Checker {
 public:
  explicit Checker(const ViewPtr& first_view) { history_[first_view->epoch] = first_view; }

  // `member`, which holds the results of the calls up to `held`, has learnt of `view`.
  void Learned(const Member& member, const ViewPtr& view, Sequence held);
  // `state` sums up all that the member has been returned so far. `tensor` is what the call left in
  // its caller's memory.
  void Returned(const Member& member, const Step& step, bool ran_empty, uint64_t tensor,
                uint64_t state);
  void ReportViolation(const Member& member, const std::string& text);

  // The first broken promise, or nothing.
  const std::string& violation() const { return violation_; }
  const ViewPtr& latest() const { return history_.rbegin()->second; }
  const ViewPtr& ViewOf(Epoch epoch) const { return history_.at(epoch); }
  Sequence last_call() const { return outcomes_.empty() ? Sequence{} : outcomes_.rbegin()->first; }

 private:
  struct Outcome {
    Step step;
    bool ran_empty = false;
    uint64_t state = 0;
  };

  std::map<Epoch, ViewPtr> history_;
  std::map<Sequence, Outcome> outcomes_;
  std::string violation_;
};

}  // namespace ringmend::simulation
