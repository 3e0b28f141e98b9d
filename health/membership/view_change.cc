#include "health/membership/view_change.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "health/membership/successor.h"

namespace ringmend {
namespace {

// Ticks within which a live member normally answers. The first may come at once.
constexpr int kPrompt = 2;
// Ticks that a member without a quorum spends asking whether the others have decided already.
constexpr int kGrace = 4;
// In units of patience. It leaves time for several coordinators to fall silent in turn.
constexpr int kLongestViewChange = 8;

}  // namespace

ViewChange::ViewChange(ViewPtr view, Report report, int patience, Outbox& outbox)
    : view_(std::move(view)),
      self_(outbox.self().rank),
      patience_(patience),
      outbox_(outbox),
      report_(std::move(report)),
      gossip_(view_->Find(self_) - view_->members.data()) {}

void ViewChange::Start() {
  if (!coordinator_) ChooseCoordinator();
}

void ViewChange::Receive(const Message& message) {
  std::visit(
      [&](const auto& body) {
        if constexpr (requires { this->On(message.from, body); }) On(message.from, body);
      },
      message.body);
}

void ViewChange::Tick() {
  ++age_;
  without_quorum_ = QuorumLives() ? 0 : without_quorum_ + 1;
  if (campaign_) {
    ++campaign_->age;
    Solicit();
    ProposeIfReady();
  } else if (!coordinator_ || *coordinator_ == self_) {
    ChooseCoordinator();
  } else if (++waited_ > (IsLost(*coordinator_) ? kPrompt : patience_ + patience_ / 2 + kPrompt)) {
    // The limit is longer than the coordinator's own wait for a silent member.
    passed_over_.insert(*coordinator_);
    ChooseCoordinator();
  } else {
    Send(*view_->Find(*coordinator_), report_);
  }
  Gossip();
}

void ViewChange::Lose(Rank rank, const std::string& reason) {
  if (rank == self_ || !lost_.insert(rank).second) return;
  report_.lost.push_back({rank, reason});
  if (campaign_) campaign_->reports.erase(rank);
  passed_over_.erase(rank);  // A verdict unseats a coordinator even if a rumour came first.
  PassOver(rank);
  ProposeIfReady();
}

std::optional<std::string> ViewChange::Hopeless() const {
  if (without_quorum_ <= kGrace && age_ <= kLongestViewChange * patience_) return std::nullopt;
  std::string text = absl::StrCat("it has no quorum of the ", view_->members.size(), " members");
  constexpr size_t kNamed = 8;
  for (size_t i = 0; i < std::min(kNamed, report_.lost.size()); ++i) {
    const Loss& loss = report_.lost[i];
    absl::StrAppend(&text, "; rank ", ToInt(loss.rank), " is lost: ", loss.reason);
  }
  return text;
}

void ViewChange::On(const Member& /*from*/, const Report& report) {
  // A rumour is good enough to try another coordinator, but not to evict: its source may be the
  // one who is cut off.
  for (const Loss& loss : report.lost) PassOver(loss.rank);
}

void ViewChange::On(const Member& from, const Message::Prepare& prepare) {
  if (Honour(from, prepare.ballot)) Send(from, Message::Promise{promised_, report_, accepted_});
}

void ViewChange::On(const Member& from, const Message::Promise& promise) {
  if (!campaign_ || campaign_->ballot != promise.ballot || campaign_->proposed) return;
  if (lost_.erase(from.rank) > 0) {
    std::erase_if(report_.lost, [&](const Loss& loss) { return loss.rank == from.rank; });
  }
  campaign_->reports[from.rank] = promise.report;
  if (promise.accepted.ballot > campaign_->inherited.ballot) {
    campaign_->inherited = promise.accepted;
  }
  ProposeIfReady();
}

void ViewChange::On(const Member& from, const Proposal& proposal) {
  if (!Honour(from, proposal.ballot)) return;
  if (accepted_.ballot != proposal.ballot) waited_ = 0;
  accepted_ = proposal;
  Send(from, Message::Accepted{proposal.ballot});
}

void ViewChange::On(const Member& from, const Message::Accepted& accepted) {
  if (!campaign_ || campaign_->ballot != accepted.ballot || !campaign_->proposed) return;
  campaign_->accepted.insert(from.rank);
  DecideIfChosen();
}

void ViewChange::On(const Member& /*from*/, const Message::Nack& nack) { Yield(nack.ballot); }

void ViewChange::Send(const Member& to, Message::Body body) {
  outbox_.Send(to, view_->epoch, std::move(body));
}

bool ViewChange::Honour(const Member& from, Ballot ballot) {
  Yield(ballot);
  if (ballot == promised_) return true;
  Send(from, Message::Nack{promised_});
  return false;
}

// A higher ballot is always given its chance, or two members that doubt each other would duel.
void ViewChange::Yield(Ballot ballot) {
  if (ballot <= promised_ || view_->Find(ballot.owner) == nullptr) return;
  promised_ = ballot;
  campaign_.reset();
  coordinator_ = ballot.owner;
  waited_ = 0;
}

void ViewChange::PassOver(Rank rank) {
  if (rank != self_ && passed_over_.insert(rank).second && coordinator_ == rank) {
    ChooseCoordinator();
  }
}

void ViewChange::ChooseCoordinator() {
  const Member& first = *std::ranges::find_if(
      view_->members, [&](const Member& member) { return !passed_over_.contains(member.rank); });
  coordinator_ = first.rank;
  waited_ = 0;
  if (first.rank != self_) {
    Send(first, report_);
  } else if (QuorumLives()) {
    Lead();
  }
}

void ViewChange::Lead() {
  promised_ = {promised_.round + 1, self_};
  campaign_.emplace(Campaign{.ballot = promised_, .inherited = accepted_});
  campaign_->reports[self_] = report_;
  Solicit();
  ProposeIfReady();
}

// Asks everyone whose answer is missing, the lost too, as a verdict can be wrong.
void ViewChange::Solicit() {
  for (const Member& member : view_->members) {
    if (!campaign_->proposed) {
      if (!campaign_->reports.contains(member.rank)) Send(member, Message::Prepare{promised_});
    } else if (!campaign_->accepted.contains(member.rank)) {
      Send(member, accepted_);
    }
  }
}

// Whoever has not reported is evicted, so a quorum is not enough while more may answer.
bool ViewChange::HeardEnough() const {
  if (campaign_->inherited.view || campaign_->age > patience_) return true;
  std::set<Rank> accused;
  if (campaign_->age >= kPrompt) {
    for (const auto& [rank, report] : campaign_->reports) {
      for (const Loss& loss : report.lost) accused.insert(loss.rank);
    }
  }
  return std::ranges::all_of(view_->members, [&](const Member& member) {
    return campaign_->reports.contains(member.rank) || IsLost(member.rank) ||
           accused.contains(member.rank);
  });
}

void ViewChange::ProposeIfReady() {
  if (!campaign_ || campaign_->proposed || !HeardEnough() ||
      !view_->IsQuorum([&](Rank rank) { return campaign_->reports.contains(rank); })) {
    return;
  }
  campaign_->reports[self_] = report_;
  campaign_->proposed =
      campaign_->inherited.view
          ? campaign_->inherited.view
          : std::make_shared<const View>(Successor(*view_, campaign_->reports, report_.lost));
  accepted_ = {promised_, campaign_->proposed};
  campaign_->accepted.insert(self_);
  DecideIfChosen();
  if (!decision_) Solicit();
}

void ViewChange::DecideIfChosen() {
  if (!view_->IsQuorum([&](Rank rank) { return campaign_->accepted.contains(rank); })) return;
  decision_ = campaign_->proposed;
  for (const Member& member : view_->members) {
    if (member.rank != self_) Send(member, Message::Decided{decision_});
  }
  for (const Member& member : decision_->members) {
    if (member.since == decision_->epoch) Send(member, Message::Decided{decision_});
  }
}

// Another member may have the decision, or not know yet that the epoch is over. Without a quorum,
// the last hope is that a verdict was wrong.
void ViewChange::Gossip() {
  const bool asks_the_lost = without_quorum_ > 0;
  for (size_t tries = 0; tries < view_->members.size(); ++tries) {
    gossip_ = (gossip_ + 1) % view_->members.size();
    const Member& member = view_->members[gossip_];
    if (member.rank == self_ || member.rank == coordinator_) continue;
    if (IsLost(member.rank) && !asks_the_lost) continue;
    Send(member, report_);
    return;
  }
}

bool ViewChange::QuorumLives() const {
  return view_->IsQuorum([&](Rank rank) { return !IsLost(rank); });
}

}  // namespace ringmend
