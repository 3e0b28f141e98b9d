#include "health/membership/membership.h"

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"

namespace ringmend {

Membership::Membership(Member self, ViewPtr view, int timeout_ticks)
    : timeout_ticks_(timeout_ticks),
      outbox_(std::move(self)),
      view_(std::move(view)),
      commit_(view_),
      waiting_(timeout_ticks) {
  if (!view_->Has(outbox_.self())) learner_.emplace(view_, timeout_ticks_, outbox_);
}

void Membership::Receive(const MembershipMessage& message) {
  // A restarted worker may have its predecessor's address, but none of its promises.
  if (!message.to.Is(self())) return;
  Dispatch(message);
  Advance();
  const auto* decided = std::get_if<MembershipMessage::Decided>(&message.body);
  if (decided != nullptr && decided->confirm) {
    outbox_.Send(message.from, view_->epoch, MembershipMessage::Confirmed{});
  }
}

void Membership::Tick() {
  waiting_.Tick();
  if (graceful_leave_) graceful_leave_->Tick();
  if (out_) return;
  if (learner_) learner_->Tick();
  if (view_change_) view_change_->Tick();
  Advance();
}

void Membership::OnLost(const Member& member, const std::string& reason) {
  waiting_.Remove(member);
  if (graceful_leave_) graceful_leave_->OnLost(member);
  if (!IsMember() || !view_->Has(member) || member.Is(self())) return;
  BeginViewChange().OnLost(member.rank, reason);
  Advance();
}

void Membership::Leave(const LeaveRequest& request) {
  if (out_ || leaving_) return;
  leaving_ = request;
  if (learner_) {
    out_ = request.reason;
    return;
  }
  BeginViewChange().report().leaving = request;
  Advance();
}

void Membership::AskForNewerView() {
  const std::vector<Member>& members = view_->members;
  if (!ActiveEpoch() || members.size() == 1) return;
  if (members[view_requests_ % members.size()].Is(self())) ++view_requests_;
  outbox_.Send(members[view_requests_++ % members.size()], view_->epoch,
               MembershipMessage::JoinRequest{});
}

Step Membership::Next() {
  if (learner_ && !out_) {
    learner_->Ready();
    return {};
  }
  Step step = learner_ ? Step{} : commit_.Next();
  const bool ends = step.kind == Step::Kind::kCommit || step.kind == Step::Kind::kFail;
  return out_ && !ends ? Step{Step::Kind::kLeftJob} : step;
}

bool Membership::MarkPrepared(Epoch epoch, std::optional<std::vector<Member>> learners) {
  return IsMember() && commit_.MarkPrepared(epoch, std::move(learners));
}

void Membership::AllPrepared(Epoch epoch) {
  if (IsMember() && !commit_.AllPrepared(epoch)) Interrupt(epoch, std::nullopt);
}

void Membership::Interrupt(Epoch epoch, std::optional<Rank> peer) {
  // Links of an epoch that is over are expected to fail, which says nothing about the peer.
  if (ActiveEpoch() != epoch) return;
  Report& report = BeginViewChange().report();
  if (peer) report.unreachable.push_back(*peer);
  Advance();
}

void Membership::Fail(Epoch epoch, absl::Status failure, bool evicts_late) {
  // Otherwise the call will run again, and meet the same failure if it is still there.
  if (ActiveEpoch() != epoch) return;
  BeginViewChange().report().evicts_late = evicts_late && !LostRanks(failure).empty();
  BeginViewChange().report().failure = std::move(failure);
  Advance();
}

std::vector<Member> Membership::LearnersToServe() const {
  if (!IsMember() || !view_->Donor().Is(self())) return {};
  return waiting_.For(*view_);
}

std::optional<Epoch> Membership::ActiveEpoch() const {
  if (!IsMember() || view_change_) return std::nullopt;
  return view_->epoch;
}

ViewChange& Membership::BeginViewChange() {
  if (!view_change_) view_change_.emplace(view_, commit_.Stop(), timeout_ticks_, outbox_);
  return *view_change_;
}

void Membership::Dispatch(const MembershipMessage& message) {
  if (graceful_leave_) graceful_leave_->Receive(message);
  if (learner_) {
    if (out_) return;
    learner_->Receive(message);
    if (message.epoch > learner_->view()->epoch)
      early_.insert_or_assign(message.from.rank, message);
  } else if (const auto* decided = std::get_if<MembershipMessage::Decided>(&message.body)) {
    if (!out_ && decided->view->epoch > view_->epoch) Learn(decided->view);
  } else if (const auto* request = std::get_if<MembershipMessage::JoinRequest>(&message.body)) {
    if (out_ && !graceful_leave_) return;
    if (request->ready && !view_->Has(message.from)) waiting_.Add(message.from);
    outbox_.Send(message.from, view_->epoch, MembershipMessage::Decided{view_});
  } else if (message.epoch < view_->epoch) {
    // A member that is behind repeats its report until it has the decision, so other messages need
    // no answer.
    if (std::holds_alternative<Report>(message.body)) {
      outbox_.Send(message.from, view_->epoch, MembershipMessage::Decided{view_});
    }
  } else if (out_) {
    return;
  } else if (message.epoch > view_->epoch) {
    early_.insert_or_assign(message.from.rank, message);
    outbox_.Send(message.from, view_->epoch, BeginViewChange().report());
  } else if (view_->Has(message.from)) {
    ReceiveInEpoch(message);
  }
}

void Membership::ReceiveInEpoch(const MembershipMessage& message) {
  if (const auto* goodbye = std::get_if<MembershipMessage::Goodbye>(&message.body)) {
    commit_.SettledElsewhere(goodbye->settled);
    BeginViewChange().OnLost(message.from.rank, goodbye->reason);
    return;
  }
  if (const auto* report = std::get_if<Report>(&message.body)) {
    commit_.SettledElsewhere(report->settled);
  }
  BeginViewChange().Receive(message);
}

// Installs decisions and replays early messages until nothing changes. That can span several
// epochs.
void Membership::Advance() {
  if (learner_ && !out_) {
    if (!learner_->Admitted()) {
      out_ = learner_->ReasonToGiveUp();
      return;
    }
    view_ = learner_->view();
    learner_.reset();
    commit_ = Commit::Admitted(view_);
    decisions_.push_back(view_);
  }
  while (!out_) {
    auto early = std::ranges::find_if(
        early_, [&](const auto& entry) { return entry.second.epoch <= view_->epoch; });
    if (view_change_ && view_change_->decision()) {
      Learn(ViewPtr(view_change_->decision()));
    } else if (early != early_.end()) {
      Dispatch(early_.extract(early).mapped());
    } else if (!view_change_) {
      return;
    } else if (std::optional<std::string> reason = view_change_->ReasonToGiveUp()) {
      GiveUp(*reason);
    } else {
      view_change_->Start();
      if (!view_change_->decision()) return;
    }
  }
}

void Membership::Learn(const ViewPtr& next) {
  const Sequence prepared = commit_.Stop().prepared;
  const bool follows = next->epoch == ringmend::Next(view_->epoch) && next->cut <= prepared;
  view_change_.reset();
  view_ = next;
  decisions_.push_back(next);
  if (!follows || !next->Has(self())) {
    Depart(next);
    return;
  }
  commit_.Install(next);
  if (leaving_) BeginViewChange().report().leaving = leaving_;
}

void Membership::Depart(const ViewPtr& next) {
  auto own = std::ranges::find_if(
      next->departures, [&](const Departure& departure) { return departure.member.Is(self()); });
  if (own == next->departures.end()) {
    out_ = OwnReasonOr("it was voted out");
  } else if (own->orderly()) {
    out_ = own->reason;
    graceful_leave_.emplace(next, timeout_ticks_, outbox_);
  } else {
    out_ = absl::StrCat("it was voted out: ", own->reason);
  }
}

void Membership::GiveUp(const std::string& reason) {
  out_ = OwnReasonOr(reason);
  for (const Member& member : view_->members) {
    if (member.Is(self())) continue;
    outbox_.Send(member, view_->epoch,
                 MembershipMessage::Goodbye{commit_.settled(), OwnReasonOr("it had no quorum")});
  }
  view_change_.reset();
}

}  // namespace ringmend
