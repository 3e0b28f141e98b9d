#include "health/membership/graceful_leave.h"

namespace ringmend {

GracefulLeave::GracefulLeave(ViewPtr view, int timeout_ticks, Outbox& outbox)
    : view_(std::move(view)),
      timeout_ticks_(timeout_ticks),
      outbox_(outbox),
      done_(view_->members.empty()) {
  for (const Member& member : view_->members) waiting_.insert(member.rank);
  auto first = std::ranges::find_if(view_->departures, &Departure::orderly);
  if (first->member.Is(outbox_.self())) SendDecision();
}

void GracefulLeave::Receive(const MembershipMessage& message) {
  if (std::holds_alternative<MembershipMessage::Confirmed>(message.body))
    StopWaitingFor(message.from);
  if (std::holds_alternative<MembershipMessage::Released>(message.body) &&
      message.epoch == view_->epoch) {
    done_ = true;
  }
}

void GracefulLeave::Tick() {
  if (++age_ > timeout_ticks_) done_ = true;
  if (!done_ && age_ > 1) SendDecision();
}

void GracefulLeave::OnLost(const Member& member) { StopWaitingFor(member); }

void GracefulLeave::SendDecision() {
  for (Rank rank : waiting_) {
    outbox_.Send(*view_->Find(rank), view_->epoch, MembershipMessage::Decided{view_, true});
  }
}

void GracefulLeave::StopWaitingFor(const Member& member) {
  if (done_ || !view_->Has(member)) return;
  waiting_.erase(member.rank);
  if (!waiting_.empty()) return;
  done_ = true;
  for (const Departure& departure : view_->departures) {
    if (departure.orderly() && !departure.member.Is(outbox_.self())) {
      outbox_.Send(departure.member, view_->epoch, MembershipMessage::Released{});
    }
  }
}

}  // namespace ringmend
