#include "health/membership/waiting_learners.h"

namespace ringmend {

std::vector<Member> CompletingDomains(const View& view, std::vector<Member> learners) {
  std::map<int, int> present;
  for (const Member& member : view.members) ++present[view.DomainOf(member.rank)];
  for (const Member& learner : learners) ++present[view.DomainOf(learner.rank)];
  std::erase_if(learners, [&](const Member& learner) {
    return present[view.DomainOf(learner.rank)] < view.domain_size;
  });
  return learners;
}

void WaitingLearners::Add(const Member& learner, bool ready) {
  reserved_[learner.rank] = timeout_ticks_;
  if (!ready) return;
  Entry& entry = ready_.try_emplace(learner.rank, Entry{learner}).first->second;
  if (entry.learner.Is(learner)) entry.silent = 0;
}

void WaitingLearners::Remove(const Member& learner) {
  auto entry = ready_.find(learner.rank);
  if (entry == ready_.end() || !entry->second.learner.Is(learner)) return;
  ready_.erase(entry);
  reserved_.erase(learner.rank);
}

void WaitingLearners::Tick() {
  for (auto& [rank, entry] : ready_) ++entry.silent;
  std::erase_if(ready_, [&](const auto& entry) { return entry.second.silent > timeout_ticks_; });
  for (auto& [rank, ticks] : reserved_) --ticks;
  std::erase_if(reserved_, [](const auto& entry) { return entry.second < 0; });
}

// Fewer are admitted than there are members, so that those keep a quorum if all the new ones fail.
// One domain is always admitted, or a small job could never grow.
std::vector<Member> WaitingLearners::For(const View& view) const {
  std::vector<Member> learners;
  for (const auto& [rank, entry] : ready_) {
    if (view.Find(rank) == nullptr) learners.push_back(entry.learner);
  }
  if (learners.empty()) return learners;
  learners = CompletingDomains(view, std::move(learners));
  const size_t most = std::max<size_t>(view.members.size() - 1, view.domain_size);
  if (learners.size() > most) learners.resize(most);
  return CompletingDomains(view, std::move(learners));
}

std::vector<Rank> WaitingLearners::Reserve(const View& view, int count, int limit, int ticks) {
  std::vector<Rank> free;
  std::map<int, int> free_in_domain;
  for (int number = 0; number < limit; ++number) {
    const Rank rank{number};
    if (view.Find(rank) != nullptr || reserved_.contains(rank)) continue;
    free.push_back(rank);
    ++free_in_domain[view.DomainOf(rank)];
  }
  if (std::ssize(free) < count) return free;
  if (count % view.domain_size == 0) {
    std::ranges::stable_partition(
        free, [&](Rank rank) { return free_in_domain[view.DomainOf(rank)] == view.domain_size; });
  }
  free.resize(count);
  std::ranges::sort(free);
  for (const Rank rank : free) reserved_[rank] = ticks;
  return free;
}

}  // namespace ringmend
