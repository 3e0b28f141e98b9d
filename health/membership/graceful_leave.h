// What a member that voted on its own removal owes to those who stay.
#pragma once

#include <set>

#include "health/membership/view.h"

namespace ringmend {

// The members that stay may be too few to form a quorum of the old epoch, and so could not recover
// the decision by themselves. Leaving workers therefore wait, for `timeout_ticks` at most, until
// all who stay have confirmed it. The lowest of them sends it, and the others do if that is slow.
class GracefulLeave {
 public:
  // `view` is the decision that removed this worker.
  GracefulLeave(ViewPtr view, int timeout_ticks, Outbox& outbox);

  void Receive(const MembershipMessage& message);
  void Tick();
  void OnLost(const Member& member);

  bool done() const { return done_; }

 private:
  void SendDecision();
  void StopWaitingFor(const Member& member);

  const ViewPtr view_;
  const int timeout_ticks_;
  Outbox& outbox_;
  std::set<Rank> waiting_;
  int age_ = 0;
  bool done_ = false;
};

}  // namespace ringmend
