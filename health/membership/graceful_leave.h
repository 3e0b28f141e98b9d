// The last duty of a member that asked to leave.
#pragma once

#include <set>

#include "health/membership/view.h"

namespace ringmend {

// Those who stay may be too few to recover the decision once the leavers' votes are gone. So the
// leavers wait, for `patience` ticks at most, until all who stay have it. The lowest leaver sees to
// that, and the others step in if it is slow.
class GracefulLeave {
 public:
  // `view` is the decision that let this worker go.
  GracefulLeave(ViewPtr view, int patience, Outbox& outbox);

  void Receive(const Message& message);
  void Tick();
  void Lose(const Member& member);

  bool done() const { return done_; }

 private:
  void Spread();
  void StopWaitingFor(const Member& member);

  const ViewPtr view_;
  const int patience_;
  Outbox& outbox_;
  std::set<Rank> waiting_;
  int age_ = 0;
  bool done_ = false;
};

}  // namespace ringmend
