// One call under on-failure=continue, from its first attempt to its outcome: when to save and
// restore its input, when to run it again, and when to vote.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "health/membership/membership.h"

namespace ringmend {

// What the protocol needs to know about a call.
struct CallInfo {
  GroupId group = kWorldGroup;
  bool admits = false;  // It is a sync of the job's group, in which a learner waits to be admitted.
  std::optional<int> root;  // It cannot run without this member.
  // It has a part for each of `issued`, and runs among no others.
  bool needs_issued_members = false;
  std::span<const int> issued;  // The members, ascending, as its caller knew them.
  bool overwrites_input = false;
  int32_t digest = 0;        // A hash of those arguments that do not depend on the members.
  bool evicts_late = false;  // A timeout evicts the late members, instead of failing the call.
};

// A state machine without I/O. Its driver performs each action that Next returns, and passes the
// result to the following Next. ContinuePolicy drives it in a worker, and the simulator in tests.
class PendingCall {
 public:
  enum class Action : uint8_t {
    kWait,           // Sleep until the membership may have changed.
    kAwaitState,     // The same on a learner, which receives the donor's state meanwhile.
    kOpenLinks,      // Make communicators for step().view.
    kSaveInput,      // Copy what the call overwrites to the undo log.
    kExchange,       // Run the call over the open links.
    kExchangeEmpty,  // It lacks members that it needs: exchange only its digest.
    kReconcile,      // Exchange ReconcilePayload() with all members, and return the result of
                     // Reconcile.
    kVote,           // Tell all members that this one is prepared, and wait until all have said so.
    kCloseLinks,     // Revoke all memory that peers may read in place, and close the links.
    kRestoreInput,   // Copy the undo log back.
    kLeave,          // Take this rank out of the job, because of error() or an eviction.
    // The last four end the call.
    kCommit,     // It stands, among step().view. If missing() is set, it ran empty.
    kFail,       // It fails on all members with step().view->failure.
    kSuspended,  // It fails here, because this rank has been suspended.
    kLeftJob,    // This rank is out of the job, and does not know the outcome.
  };

  // `open` is the epoch whose links are still open from an earlier call.
  PendingCall(const CallInfo& info, std::optional<Epoch> open) : info_(info), open_(open) {}

  Action Next(Membership& membership, const absl::Status& result);

  // Gives the call up, unless it has an outcome already. The input is still restored.
  void Abandon(const absl::Status& cause);
  // During kExchange of a sync: the call admits `learners`, so only a view change can commit it.
  // They are known to the donor alone, and the other members pass none.
  void SetLearners(std::vector<Member> learners) { learners_ = std::move(learners); }

  // Callers that wait for their calls at different times can issue one call under different
  // members, so that some run it and others run it empty. That shows as a mismatch, after which
  // all exchange a small payload. Reconcile then makes the call empty on all, if all meant the same
  // call.
  std::vector<int32_t> ReconcilePayload() const;
  absl::Status Reconcile(std::span<const std::vector<int32_t>> payloads);  // In member order.

  const Step& step() const { return step_; }
  // Set if the call ran empty, to the issued members that are gone.
  const std::optional<std::vector<int>>& missing() const { return missing_; }
  const absl::Status& error() const { return error_; }
  bool restore_failed() const { return restore_failed_; }

 private:
  std::optional<Action> ContinueAttempt(Membership& membership, const absl::Status& result);
  void ReportFailure(Membership& membership, const absl::Status& failure);
  Action FollowStep(Membership& membership);
  Action AsNonMember(Membership& membership);
  Action StartAttempt(Membership& membership);
  std::optional<Action> RollBack();
  bool CanRunAmong(const View& view) const;

  const CallInfo info_;
  std::optional<Epoch> open_;
  Action last_ = Action::kWait;
  Step step_;
  bool saved_ = false;       // The undo log holds the input, and the tensors may differ from it.
  bool has_result_ = false;  // From an exchange over the open links.
  bool left_ = false;
  bool restore_failed_ = false;
  std::optional<std::vector<int>> missing_;
  std::optional<std::vector<Member>> learners_;
  absl::Status mismatch_;
  absl::Status error_;  // Why this rank cannot go on.
};

}  // namespace ringmend
