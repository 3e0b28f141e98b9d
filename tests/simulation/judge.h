// Holds all that workers decide and return against the promises of on-failure=continue.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "health/membership/commit.h"
#include "health/membership/view.h"

namespace ringmend::simulation {

// What `member` puts into `call`.
uint64_t InputOf(const Member& member, Sequence call);

// Every fourth call is a sync, and the others are sums.
bool IsSync(Sequence call);

class Judge {
 public:
  explicit Judge(const ViewPtr& founding) { history_[founding->epoch] = founding; }

  // `member`, which holds the results of the calls up to `held`, has learnt of `view`.
  void Learned(const Member& member, const ViewPtr& view, Sequence held);
  // `state` sums up all that the member has been returned so far.
  void Returned(const Member& member, const Step& step, uint64_t result, uint64_t state);
  void Object(const Member& member, const std::string& text);

  // The first broken promise, or nothing.
  const std::string& objection() const { return objection_; }
  const ViewPtr& latest() const { return history_.rbegin()->second; }
  const ViewPtr& ViewOf(Epoch epoch) const { return history_.at(epoch); }
  Sequence last_call() const { return outcomes_.empty() ? Sequence{} : outcomes_.rbegin()->first; }

 private:
  struct Outcome {
    Step step;
    uint64_t state = 0;
  };

  std::map<Epoch, ViewPtr> history_;
  std::map<Sequence, Outcome> outcomes_;
  std::string objection_;
};

}  // namespace ringmend::simulation
