// Both sides of a sync under on-failure=continue: the members', and a newcomer's.
#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "server/group/continue_policy.h"
#include "server/group/state_transfer.h"

namespace ringmend {
namespace {

constexpr std::array<std::byte, 1> kHasApplicants{};

absl::Status Stalled(int peer) { return LinkFailure(peer, "the state has stopped moving"); }

}  // namespace

// The roll call tells everyone whether the donor has applicants. Without any, no tensor is touched.
absl::Status MendingTeam::Sync(PendingCall& pending, uint64_t number,
                               std::optional<std::vector<Member>>& admitted) {
  const std::vector<Member> applicants =
      membership_.Use([](Membership& machine) { return machine.Applicants(); });
  RINGMEND_TRY(communicators_->host->ExchangeSignatures(
      pending.call, number, applicants.empty() ? Bytes() : kHasApplicants));
  const auto donor =
      static_cast<size_t>(&communicators_->view->Donor() - communicators_->view->members.data());
  if (communicators_->host->PayloadOf(donor).empty()) return absl::OkStatus();

  admitted.emplace();
  if (!applicants.empty()) RINGMEND_TRY(undo_log_.Take(pending.call, pending.pager));
  for (const Member& applicant : applicants) {
    const absl::Status given = Donate(pending, applicant);
    if (given.ok()) {
      admitted->push_back(applicant);
    } else if (PeerOfLinkFailure(given)) {
      membership_.Use([&](Membership& machine) { machine.Dismiss(applicant); });
      Log(site_.settings.rank, absl::StrCat("the replacement for rank ", ToInt(applicant.rank),
                                            " did not take the state: ", given.message()));
    } else {
      return given;
    }
  }
  return absl::OkStatus();
}

absl::Status MendingTeam::Donate(const PendingCall& pending, const Member& applicant) {
  const PeerInfo card = PeerInfoOf(applicant);
  Waiter waiter([&](absl::Duration waited) {
    if (communicators_->waiter->aborted()) return communicators_->waiter->status();
    return waited < site_.settings.failure_timeout ? absl::OkStatus() : Stalled(ToInt(card.rank));
  });
  const absl::StatusOr<std::unique_ptr<Link>> link = site_.connections.Dial(
      *site_.control, card, {kStateTransferChannel, site_.settings.rank, card.secret}, waiter);
  if (!link.ok()) return link.status();
  return StateTransfer({ToInt(card.rank), link->get()}, waiter)
      .Give(communicators_->view->epoch, pending.call, undo_log_.bytes());
}

// One turn of a newcomer's wait: for a donor's link, or for the decision that admits it.
absl::Status MendingTeam::AwaitState(PendingCall& pending) {
  const absl::Duration start = Uptime();
  int donor = 0;
  const absl::StatusOr<std::unique_ptr<Link>> link =
      site_.connections.Accept(kStateTransferChannel, waiter_, donor);
  if (!link.ok()) return link.status();
  if (*link) {
    const absl::Status status = ReceiveState(pending, {donor, link->get()});
    return PeerOfLinkFailure(status) ? absl::OkStatus() : status;
  }
  pending.waited += std::min(Uptime() - start, site_.settings.failure_timeout);
  return pending.patience.Check(pending.waited, [this] {
    const Members members =
        membership_.Use([](Membership& machine) { return MembersOf(*machine.view()); });
    return std::vector<int>(members.begin(), members.end());
  });
}

absl::Status MendingTeam::ReceiveState(const PendingCall& pending, Peer donor) {
  Epoch epoch{UINT64_MAX};
  Waiter waiter([&](absl::Duration waited) {
    if (waiter_.aborted()) return waiter_.status();
    const bool over =
        membership_.Use([&](Membership& machine) { return machine.view()->epoch > epoch; });
    return over || waited > site_.settings.failure_timeout ? Stalled(donor.rank) : absl::OkStatus();
  });
  const auto allowed = [&](bool (Learner::*event)(Epoch)) {
    return membership_.Use([&](Membership& machine) {
      return machine.learner() != nullptr && (machine.learner()->*event)(epoch);
    });
  };
  StateTransfer transfer(donor, waiter);
  RINGMEND_TRY(transfer.HearOffer(pending.call, epoch));
  if (!allowed(&Learner::BeginStaging)) return absl::OkStatus();
  RINGMEND_TRY(undo_log_.Fit(pending.call));
  RINGMEND_TRY(transfer.Take(undo_log_.bytes()));
  return allowed(&Learner::FinishStaging) ? transfer.Confirm() : absl::OkStatus();
}

}  // namespace ringmend
