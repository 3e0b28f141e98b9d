#include "health/membership/pending_call.h"

#include "collectives/base/errors.h"

namespace ringmend {

using Action = PendingCall::Action;

Action PendingCall::Next(Membership& membership, const absl::Status& result) {
  const std::optional<Action> next = ContinueAttempt(membership, result);
  return last_ = next && error_.ok() ? *next : FollowStep(membership);
}

void PendingCall::Abandon(const absl::Status& cause) {
  if (step_.kind == Step::Kind::kFail && !restore_failed_) return;
  error_.Update(cause);
  step_.kind = Step::Kind::kLeftJob;
}

// Takes the result of the last action, and returns the next one of the same attempt, if any.
std::optional<Action> PendingCall::ContinueAttempt(Membership& membership,
                                                   const absl::Status& result) {
  const bool exchanged = last_ == Action::kExchange || last_ == Action::kExchangeEmpty;
  if (exchanged && absl::IsFailedPrecondition(result)) {
    mismatch_ = result;
    return Action::kReconcile;
  }
  if (!result.ok()) {
    restore_failed_ |= last_ == Action::kRestoreInput;
    const bool used_links = exchanged || last_ == Action::kReconcile || last_ == Action::kVote;
    used_links ? ReportFailure(membership, result) : Abandon(result);
  } else if (last_ == Action::kSaveInput) {
    saved_ = true;
  } else if (last_ == Action::kVote) {
    membership.AllPrepared(info_.group, *open_);
  } else if (exchanged || last_ == Action::kReconcile) {
    has_result_ = true;
    if (membership.MarkPrepared(info_.group, *open_, learners_)) return Action::kVote;
  }
  return std::nullopt;
}

void PendingCall::ReportFailure(Membership& membership, const absl::Status& failure) {
  if (const std::optional<int> peer = PeerOfLinkFailure(failure)) {
    membership.Interrupt(info_.group, *open_, {.unreachable = {Rank{*peer}}});
  } else if (absl::IsDeadlineExceeded(failure) || absl::IsFailedPrecondition(failure)) {
    const bool evicts =
        info_.evicts_late && absl::IsDeadlineExceeded(failure) && !LostRanks(failure).empty();
    membership.Interrupt(info_.group, *open_, {.failure = failure, .evicts_late = evicts});
  } else if (!absl::IsAborted(failure)) {  // ABORTED only means that the epoch is over.
    Abandon(failure);
  }
}

Action PendingCall::FollowStep(Membership& membership) {
  if (step_.kind == Step::Kind::kWait || step_.kind == Step::Kind::kRun)
    step_ = membership.Next(info_.group);
  switch (step_.kind) {
    case Step::Kind::kWait:
      return Action::kWait;
    case Step::Kind::kRun:
      return StartAttempt(membership);
    case Step::Kind::kCommit:
      return Action::kCommit;
    case Step::Kind::kFail:
      return RollBack().value_or(Action::kFail);
    case Step::Kind::kNotMember:
      return AsNonMember(membership);
    case Step::Kind::kLeftJob:
      break;
  }
  // Leaving comes first, so that peers do not take the closed links for a network fault.
  return std::exchange(left_, true) ? RollBack().value_or(Action::kLeftJob) : Action::kLeave;
}

Action PendingCall::AsNonMember(Membership& membership) {
  if (const std::optional<Action> action = RollBack()) return *action;
  if (!info_.admits) return Action::kSuspended;
  step_.kind = Step::Kind::kWait;
  if (Learner* learner = membership.learner()) learner->Ready();
  return Action::kAwaitState;
}

Action PendingCall::StartAttempt(Membership& membership) {
  const View& view = *step_.view;
  if (open_ != view.epoch) {
    if (const std::optional<Action> action = RollBack()) return *action;
    open_ = view.epoch;
    return Action::kOpenLinks;
  }
  // The vote had to wait for a decision, which has left this subgroup alone.
  if (has_result_)
    return membership.MarkPrepared(info_.group, *open_, learners_) ? Action::kVote : Action::kWait;
  learners_.reset();
  missing_.reset();
  if (CanRunAmong(view)) {
    return info_.overwrites_input && !saved_ ? Action::kSaveInput : Action::kExchange;
  }
  missing_.emplace(info_.issued.begin(), info_.issued.end());
  if (info_.root && !std::ranges::binary_search(*missing_, *info_.root)) {
    missing_->insert(std::ranges::lower_bound(*missing_, *info_.root), *info_.root);
  }
  std::erase_if(*missing_, [&](int rank) { return view.Find(Rank{rank}) != nullptr; });
  return Action::kExchangeEmpty;
}

// The next action of a roll-back, or nothing once it is done. The links close before the input is
// restored, or a peer that reads this rank's memory in place could take restored bytes for results.
std::optional<Action> PendingCall::RollBack() {
  has_result_ = false;
  if (std::exchange(open_, std::nullopt)) return Action::kCloseLinks;
  if (std::exchange(saved_, false)) return Action::kRestoreInput;
  return std::nullopt;
}

bool PendingCall::CanRunAmong(const View& view) const {
  if (info_.root && view.Find(Rank{*info_.root}) == nullptr) return false;
  return !info_.needs_issued_members ||
         std::ranges::equal(info_.issued, view.members, {}, {},
                            [](const Member& member) { return ToInt(member.rank); });
}

// The digest, whether the call ran empty, and then the missing ranks.
std::vector<int32_t> PendingCall::ReconcilePayload() const {
  std::vector<int32_t> payload = {info_.digest, missing_ ? 1 : 0};
  if (missing_) payload.insert(payload.end(), missing_->begin(), missing_->end());
  return payload;
}

absl::Status PendingCall::Reconcile(std::span<const std::vector<int32_t>> payloads) {
  bool same_call = true;
  missing_.reset();
  for (size_t index = 0; index < payloads.size(); ++index) {
    const std::vector<int32_t>& payload = payloads[index];
    if (payload.size() < 2) {
      return LinkFailure(ToInt(step_.view->members[index].rank), "its payload is too short");
    }
    same_call &= payload[0] == info_.digest;
    if (payload[1] != 0 && !missing_) missing_.emplace(payload.begin() + 2, payload.end());
  }
  if (!missing_) return mismatch_;
  if (same_call) return absl::OkStatus();
  return Extended(mismatch_, "; barrier() stands for a call that was issued before a loss");
}

}  // namespace ringmend
