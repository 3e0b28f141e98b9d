// How a replacement, a newcomer or a suspended worker gets into a running job.
#pragma once

#include <optional>
#include <string>

#include "health/membership/view.h"

namespace ringmend {

// A worker that is not a member yet, and has no vote. It follows the job's views and asks each
// epoch's donor for the state.
class Learner {
 public:
  // `view` is any view that the job has had.
  Learner(ViewPtr view, int timeout_ticks, Outbox& outbox);

  // Its caller is now waiting in sync.
  void Ready();
  void Receive(const MembershipMessage& message);
  void Tick();

  // Whether to start receiving the state from the donor of `epoch`, in place of any other.
  bool BeginTransfer(Epoch epoch);
  // Whether it may tell that donor that it holds all of the state.
  bool FinishHandoff(Epoch epoch);

  // The latest view that it knows.
  const ViewPtr& view() const { return view_; }
  // Whether that view admits it, with the state that it holds.
  bool Admitted() const;
  // Nothing while it may still be admitted.
  std::optional<std::string> ReasonToGiveUp() const;

 private:
  void SendJoinRequest(const Member& member);

  ViewPtr view_;
  const int timeout_ticks_;
  Outbox& outbox_;
  bool ready_ = false;
  std::optional<Epoch> transfer_epoch_;
  bool has_state_ = false;
  int unanswered_ = 0;
  int rank_taken_ = 0;  // Ticks for which its rank has belonged to another worker.
  size_t turn_ = 0;
};

}  // namespace ringmend
