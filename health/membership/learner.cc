#include "health/membership/learner.h"

#include "absl/strings/str_cat.h"

namespace ringmend {
namespace {

// These two count failure timeouts.
constexpr int kLongestSilence = 2;
// Long enough for the job to notice that a frozen predecessor is lost, and to evict it.
constexpr int kLongestWaitForRank = 4;

}  // namespace

Learner::Learner(ViewPtr view, int timeout_ticks, Outbox& outbox)
    : view_(std::move(view)), timeout_ticks_(timeout_ticks), outbox_(outbox) {}

void Learner::Ready() {
  if (!std::exchange(ready_, true) && !view_->members.empty()) SendJoinRequest(view_->Donor());
}

void Learner::Receive(const MembershipMessage& message) {
  // Another learner may still take a suspended worker for a member.
  if (std::holds_alternative<MembershipMessage::JoinRequest>(message.body)) return;
  const auto* decided = std::get_if<MembershipMessage::Decided>(&message.body);
  if (decided == nullptr) {
    SendJoinRequest(message.from);  // It treats this worker as a member, so it has a newer view.
    return;
  }
  unanswered_ = 0;
  if (decided->view->epoch <= view_->epoch) return;
  view_ = decided->view;
  if (ready_ && !view_->members.empty() && !view_->Has(outbox_.self()))
    SendJoinRequest(view_->Donor());
}

void Learner::Tick() {
  ++unanswered_;
  rank_taken_ = view_->Find(outbox_.self().rank) != nullptr ? rank_taken_ + 1 : 0;
  if (view_->members.empty()) return;
  const Member& donor = view_->Donor();
  const Member& other = view_->members[turn_++ % view_->members.size()];
  SendJoinRequest(donor);
  if (!other.Is(donor)) SendJoinRequest(other);
}

bool Learner::BeginTransfer(Epoch epoch) {
  // A view change follows every transfer, so an epoch has one at most. Refuse a duplicate, which
  // would overwrite state that has been confirmed.
  if (!ready_ || epoch < view_->epoch || transfer_epoch_ >= epoch) return false;
  transfer_epoch_ = epoch;
  has_state_ = false;
  return true;
}

bool Learner::FinishHandoff(Epoch epoch) {
  if (transfer_epoch_ != epoch) return false;
  has_state_ = true;
  return true;
}

bool Learner::Admitted() const {
  return has_state_ && transfer_epoch_ && view_->epoch == Next(*transfer_epoch_) &&
         view_->Has(outbox_.self());
}

std::optional<std::string> Learner::ReasonToGiveUp() const {
  if (view_->members.empty()) return "the job has finished";
  if (unanswered_ > kLongestSilence * timeout_ticks_)
    return "no member of the job answers any more";
  if (rank_taken_ > kLongestWaitForRank * timeout_ticks_) {
    return absl::StrCat("another worker is rank ", ToInt(outbox_.self().rank), " of this job");
  }
  return std::nullopt;
}

void Learner::SendJoinRequest(const Member& member) {
  if (!member.Is(outbox_.self()))
    outbox_.Send(member, view_->epoch, MembershipMessage::JoinRequest{ready_});
}

}  // namespace ringmend
