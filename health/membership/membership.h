// The protocol behind on-failure=continue, as one worker sees it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "health/membership/commit.h"
#include "health/membership/graceful_leave.h"
#include "health/membership/learner.h"
#include "health/membership/view.h"
#include "health/membership/view_change.h"

namespace ringmend {

// Carries a worker from epoch to epoch. It has no thread, socket or clock, and is not thread-safe.
// After each event its driver sends TakeMessages(), aborts work in any epoch but Working(), and
// lets a waiting call ask Next() again.
class Membership {
 public:
  // A worker that `view` does not list is a newcomer. `patience` is the failure timeout in ticks.
  Membership(Member self, ViewPtr view, int patience);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;

  void Receive(const Message& message);
  void Tick();
  // This worker's own verdict. It lapses with the epoch, so it must be repeated if it still holds.
  void Lose(const Member& member, const std::string& reason);
  // Takes this worker out in order: it votes until a decision excludes it. See Gone().
  void Leave(const std::string& reason);
  // Asks a member, another each time, whether there is a later epoch.
  void Inquire();

  // The events of a call, which Commit describes. A newcomer's first call must be a sync.
  Step Next();
  bool Prepare(Epoch epoch);
  bool PrepareAdmission(Epoch epoch, std::vector<Member> learners);
  void AllPrepared(Epoch epoch);
  // The call cannot go on in this epoch. `peer` is set if the link to that member failed.
  void Interrupt(Epoch epoch, std::optional<Rank> peer);
  // A timeout or mismatch. Only a decision fails the call.
  void Fail(Epoch epoch, absl::Status failure);

  // Those to whom this worker, as the donor, should give its state in the next sync.
  std::vector<Member> Applicants() const;
  // Strikes off an applicant that could not be reached.
  void Dismiss(const Member& applicant) { waitlist_.Remove(applicant); }
  // Null unless this worker is waiting to be admitted.
  Learner* learner() { return learner_ && !out_ ? &*learner_ : nullptr; }

  std::vector<Message> TakeMessages() { return outbox_.Take(); }
  // The decisions learned since the last call, oldest first.
  std::vector<ViewPtr> TakeDecisions() { return std::exchange(decisions_, {}); }

  const Member& self() const { return outbox_.self(); }
  const ViewPtr& view() const { return learner_ ? learner_->view() : view_; }
  // The epoch in which calls may run, if there is one.
  std::optional<Epoch> Working() const;
  // Why this worker is out of the job for good, if it is.
  const std::optional<std::string>& out() const { return out_; }
  // It is out, and nobody needs it any more.
  bool Gone() const { return out_ && (!graceful_leave_ || graceful_leave_->done()); }

 private:
  bool Active() const { return !out_ && !learner_; }
  ViewChange& Stop();
  void Dispatch(const Message& message);
  void ReceiveInEpoch(const Message& message);
  void Advance();
  void Learn(const ViewPtr& next);
  void Depart(const ViewPtr& next);
  void GiveUp(const std::string& reason);

  const int patience_;
  Outbox outbox_;
  // Only the latest decision is kept for laggards. A member of one epoch reported in the one
  // before, so whoever is further behind is out, and the latest decision tells it so.
  ViewPtr view_;
  Commit commit_;
  Waitlist waitlist_;
  std::optional<Learner> learner_;
  std::optional<ViewChange> view_change_;
  std::optional<GracefulLeave> graceful_leave_;
  std::optional<std::string> leaving_;
  std::optional<std::string> out_;
  std::map<Rank, Message> early_;  // From each member, its last message of the next epoch.
  std::vector<ViewPtr> decisions_;
  size_t inquiries_ = 0;
};

}  // namespace ringmend
