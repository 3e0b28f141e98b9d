#include "health/membership/learner.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace ringmend {
namespace {

// In units of patience.
constexpr int kLongestSilence = 2;
// Long enough for the job to notice that a frozen predecessor is lost, and to evict it.
constexpr int kLongestWaitForRank = 4;

}  // namespace

Learner::Learner(ViewPtr view, int patience, Outbox& outbox)
    : view_(std::move(view)), patience_(patience), outbox_(outbox) {}

void Learner::Ready() {
  if (!std::exchange(ready_, true) && !view_->members.empty()) SendJoinRequest(view_->Donor());
}

void Learner::Receive(const Message& message) {
  const auto* decided = std::get_if<Message::Decided>(&message.body);
  if (decided == nullptr) {
    SendJoinRequest(message.from);  // It takes this worker for a member, so it has news.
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

bool Learner::BeginStaging(Epoch epoch) {
  // An epoch has one transfer at most, since a decision follows it. A repeat must not spoil it.
  if (!ready_ || epoch < view_->epoch || staging_ >= epoch) return false;
  staging_ = epoch;
  staged_ = false;
  return true;
}

bool Learner::FinishStaging(Epoch epoch) {
  if (staging_ != epoch) return false;
  staged_ = true;
  return true;
}

bool Learner::Admitted() const {
  return staged_ && staging_ && view_->epoch == Next(*staging_) && view_->Has(outbox_.self());
}

std::optional<std::string> Learner::Hopeless() const {
  if (view_->members.empty()) return "the job has finished";
  if (unanswered_ > kLongestSilence * patience_) return "no member of the job answers any more";
  if (rank_taken_ > kLongestWaitForRank * patience_) {
    return absl::StrCat("another worker is rank ", ToInt(outbox_.self().rank), " of this job");
  }
  return std::nullopt;
}

void Learner::SendJoinRequest(const Member& member) {
  if (!member.Is(outbox_.self())) outbox_.Send(member, view_->epoch, Message::JoinRequest{ready_});
}

void Waitlist::Add(const Member& learner) {
  Entry& entry = entries_.try_emplace(learner.rank, Entry{learner}).first->second;
  if (entry.learner.Is(learner)) entry.silent = 0;
}

void Waitlist::Remove(const Member& learner) {
  auto entry = entries_.find(learner.rank);
  if (entry != entries_.end() && entry->second.learner.Is(learner)) entries_.erase(entry);
}

void Waitlist::Tick() {
  for (auto& [rank, entry] : entries_) ++entry.silent;
  std::erase_if(entries_, [&](const auto& entry) { return entry.second.silent > patience_; });
}

std::vector<Member> Waitlist::For(const View& view) const {
  std::vector<Member> learners;
  for (const auto& [rank, entry] : entries_) {
    if (view.Find(rank) == nullptr) learners.push_back(entry.learner);
  }
  return learners;
}

}  // namespace ringmend
