// Both sides of a sync under on-failure=continue: the members', and a newcomer's.
#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "collectives/errors.h"
#include "server/handover.h"
#include "server/team_mending.h"

namespace ringmend {
namespace {

constexpr std::array<std::byte, 1> kHasApplicants{};

absl::Status Stalled(int peer) { return LinkFailure(peer, "the state has stopped moving"); }

}  // namespace

// The roll call tells everyone whether the donor has applicants. Without any, no tensor is touched.
absl::Status MendingTeam::Sync(Errand& errand, uint64_t number,
                               std::optional<std::vector<Member>>& admitted) {
  const std::vector<Member> applicants =
      council_.Use([](Membership& machine) { return machine.Applicants(); });
  RINGMEND_TRY(
      term_->host->Agree(errand.call, number, applicants.empty() ? Bytes() : kHasApplicants));
  const auto donor = static_cast<size_t>(&term_->view->Donor() - term_->view->members.data());
  if (term_->host->NoteOf(donor).empty()) return absl::OkStatus();

  admitted.emplace();
  if (!applicants.empty()) RINGMEND_TRY(snapshot_.Take(errand.call, errand.pager));
  for (const Member& applicant : applicants) {
    const absl::Status given = Donate(errand, applicant);
    if (given.ok()) {
      admitted->push_back(applicant);
    } else if (PeerOfLinkFailure(given)) {
      council_.Use([&](Membership& machine) { machine.Dismiss(applicant); });
      Log(site_.settings.rank, absl::StrCat("the replacement for rank ", ToInt(applicant.rank),
                                            " did not take the state: ", given.message()));
    } else {
      return given;
    }
  }
  return absl::OkStatus();
}

absl::Status MendingTeam::Donate(const Errand& errand, const Member& applicant) {
  const Card card = CardOf(applicant);
  Waiter waiter([&](absl::Duration waited) {
    if (term_->waiter->aborted()) return term_->waiter->status();
    return waited < site_.settings.failure_timeout ? absl::OkStatus() : Stalled(ToInt(card.rank));
  });
  const absl::StatusOr<std::unique_ptr<Link>> link = site_.mesh.Dial(
      *site_.control, card, {kHandoverChannel, site_.settings.rank, card.secret}, waiter);
  if (!link.ok()) return link.status();
  return Handover({ToInt(card.rank), link->get()}, waiter)
      .Give(term_->view->epoch, errand.call, snapshot_.bytes());
}

// One turn of a newcomer's wait: for a donor's link, or for the decision that admits it.
absl::Status MendingTeam::AwaitState(Errand& errand) {
  const absl::Duration start = Uptime();
  int donor = 0;
  const absl::StatusOr<std::unique_ptr<Link>> link =
      site_.mesh.Accept(kHandoverChannel, waiter_, donor);
  if (!link.ok()) return link.status();
  if (*link) {
    const absl::Status status = ReceiveState(errand, {donor, link->get()});
    return PeerOfLinkFailure(status) ? absl::OkStatus() : status;
  }
  errand.waited += std::min(Uptime() - start, site_.settings.failure_timeout);
  return errand.patience.Check(errand.waited, [this] {
    const Members members =
        council_.Use([](Membership& machine) { return MembersOf(*machine.view()); });
    return std::vector<int>(members.begin(), members.end());
  });
}

absl::Status MendingTeam::ReceiveState(const Errand& errand, Peer donor) {
  Epoch epoch{UINT64_MAX};
  Waiter waiter([&](absl::Duration waited) {
    if (waiter_.aborted()) return waiter_.status();
    const bool over =
        council_.Use([&](Membership& machine) { return machine.view()->epoch > epoch; });
    return over || waited > site_.settings.failure_timeout ? Stalled(donor.rank) : absl::OkStatus();
  });
  const auto allowed = [&](bool (Newcomer::*event)(Epoch)) {
    return council_.Use([&](Membership& machine) {
      return machine.newcomer() != nullptr && (machine.newcomer()->*event)(epoch);
    });
  };
  Handover handover(donor, waiter);
  RINGMEND_TRY(handover.HearOffer(errand.call, epoch));
  if (!allowed(&Newcomer::BeginStaging)) return absl::OkStatus();
  RINGMEND_TRY(snapshot_.Fit(errand.call));
  RINGMEND_TRY(handover.Take(snapshot_.bytes()));
  return allowed(&Newcomer::FinishStaging) ? handover.Confirm() : absl::OkStatus();
}

}  // namespace ringmend
