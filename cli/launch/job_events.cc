#include "cli/launch/job_events.h"

#include <sys/socket.h>

#include <algorithm>

#include "absl/strings/ascii.h"

namespace ringmend {

void JobEvents::Poll() {
  while (Fd socket{accept4(listener_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)}) {
    if (!connections_.emplace_back(std::move(socket)).TrustedPeer()) connections_.pop_back();
  }
  connections_.remove_if([this](MessageSocket& connection) {
    const absl::StatusOr<std::optional<absl::string_view>> message = connection.Poll();
    if (!message.ok() || !*message) return !message.ok();
    if (const std::optional<JobEvent> event = DecodeJobEvent(**message)) Add(*event);
    return true;
  });
}

void JobEvents::Add(const JobEvent& event) {
  using Kind = JobEvent::Kind;
  if (event.kind == Kind::kMismatch) mismatch_ = event;
  if (event.kind == Kind::kAttached) any_attached_ = true;
  for (const int rank : event.ranks) {
    latest_[{event.kind, rank}] = event.time;
    if (event.kind == Kind::kBlamed && !culprit_) culprit_ = rank;
    if (event.kind == Kind::kRemoved || event.kind == Kind::kAdmitted) {
      changes_[rank][event.epoch] = event.kind == Kind::kAdmitted;
    }
  }
}

bool JobEvents::NamedSince(JobEvent::Kind kind, int rank, absl::Duration time) const {
  const auto found = latest_.find({kind, rank});
  return found != latest_.end() && found->second > time;
}

std::optional<std::string> JobEvents::TakeMismatchSince(absl::Duration time) {
  if (!mismatch_ || !HasMismatchSince(time)) return std::nullopt;
  // The text may quote what a peer sent, and must stay on one line.
  std::string text = std::move(mismatch_->text);
  mismatch_.reset();
  std::ranges::replace_if(text, absl::ascii_iscntrl, ' ');
  return text;
}

bool JobEvents::WasLost(int rank) const {
  const auto admitted = latest_.find({JobEvent::Kind::kAdmitted, rank});
  // Workers report an admission at slightly different times, and a loss may follow at once.
  const absl::Duration since =
      admitted == latest_.end() ? absl::ZeroDuration() : admitted->second - absl::Seconds(1);
  return MembershipOf(rank).removed && NamedSince(JobEvent::Kind::kBlamed, rank, since);
}

JobEvents::Membership JobEvents::MembershipOf(int rank) const {
  Membership membership;
  if (const auto found = changes_.find(rank); found != changes_.end()) {
    for (const auto& [epoch, admitted] : found->second) {
      membership = {!admitted, membership.admissions + (admitted ? 1 : 0)};
    }
  }
  return membership;
}

}  // namespace ringmend
