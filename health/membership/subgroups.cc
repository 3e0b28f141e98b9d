#include "health/membership/subgroups.h"

namespace ringmend {
namespace {

View Restricted(const View& view, const std::vector<Rank>& ranks, Epoch joined_by) {
  View part;
  for (const Rank rank : ranks) {
    const Member* member = view.Find(rank);
    if (member != nullptr && member->since <= joined_by) part.members.push_back(*member);
  }
  return part;
}

}  // namespace

void Subgroups::Open(GroupId id, std::vector<Rank> ranks, Epoch joined_by, const View* view) {
  const bool added = entries_.try_emplace(id, Entry{std::move(ranks), joined_by}).second;
  if (added && view != nullptr) Start(id, *view);
}

void Subgroups::Start(GroupId id, const View& view) {
  Entry& entry = entries_.at(id);
  auto first = std::make_shared<const View>(Restricted(view, entry.ranks, entry.joined_by));
  if (first->Find(self_) == nullptr) return Close(id);
  entry.commit.emplace(std::move(first));
}

Commit* Subgroups::Find(GroupId id) {
  const auto found = entries_.find(id);
  return found != entries_.end() && found->second.commit ? &*found->second.commit : nullptr;
}

bool Subgroups::AnyInterrupted() const {
  return std::ranges::any_of(entries_, [](const auto& entry) {
    return entry.second.commit && entry.second.commit->interrupted();
  });
}

std::vector<SubgroupReport> Subgroups::Stop() {
  std::vector<SubgroupReport> reports;
  for (auto& [id, entry] : entries_) {
    if (!entry.commit) continue;
    SubgroupReport& report = reports.emplace_back(SubgroupReport{id, {}, entry.commit->Stop()});
    for (const Member& member : entry.commit->view().members) report.members.push_back(member.rank);
  }
  return reports;
}

void Subgroups::Install(const View& next) {
  for (const SubgroupChange& change : next.subgroups) {
    if (!std::ranges::binary_search(change.members, self_) || is_closed_(change.id)) {
      Close(change.id);  // Or later reports would lower the cut of those who stay.
      continue;
    }
    View view = Restricted(next, change.members, next.epoch);
    view.epoch = next.epoch;
    view.cut = change.cut;
    view.failure = change.failure;
    view.departures = next.departures;
    std::optional<Commit>& commit = entries_[change.id].commit;
    if (!commit) commit.emplace(std::make_shared<const View>());
    commit->Install(std::make_shared<const View>(std::move(view)));
  }
  std::vector<GroupId> unstarted;
  for (auto& [id, entry] : entries_)
    entry.commit ? entry.commit->Resume() : unstarted.push_back(id);
  for (const GroupId id : unstarted) Start(id, next);
}

}  // namespace ringmend
