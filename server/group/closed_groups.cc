#include "server/group/closed_groups.h"

#include <algorithm>

#include "collectives/base/errors.h"
#include "collectives/base/waiter.h"

namespace ringmend {

absl::Status ClosedGroups::Entry::Error() const {
  if (!cause.ok()) return cause;
  const int rank = ToInt(worker.rank);
  return Blaming(
      absl::UnavailableError(absl::StrCat("rank ", rank, " has finished (", address, ")")), {rank});
}

void ClosedGroups::Add(const PeerInfo& peer, const CloseNotice& notice) {
  const MutexLock lock(mutex_);
  for (const auto& [group, completed] : notice.completed)
    entries_.push_back(
        {peer.identity(), peer.address, group, completed, notice.pending, notice.cause});
  if (notice.all) entries_.push_back({peer.identity(), peer.address});
}

void ClosedGroups::AddFinished(const PeerInfo& peer, GroupId group, absl::Duration grace) {
  const auto same = [&](const Entry& entry) {
    return entry.worker == peer.identity() && entry.group == group;
  };
  const MutexLock lock(mutex_);
  if (std::ranges::any_of(entries_, same)) return;
  entries_.push_back({.worker = peer.identity(),
                      .address = peer.address,
                      .group = group,
                      .valid_from = Uptime() + grace});
}

void ClosedGroups::Forget(GroupId group) {
  const MutexLock lock(mutex_);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.group == group; });
}

size_t ClosedGroups::size() const {
  const MutexLock lock(mutex_);
  return entries_.size();
}

bool ClosedGroups::AppliesTo(const Entry& entry, GroupId group) const {
  const auto is_exact = [&](const Entry& other) {
    return other.worker == entry.worker && other.group == group &&
           other.valid_from == absl::ZeroDuration();
  };
  if (is_exact(entry)) return true;
  return entry.group.value_or(group) == group && Uptime() >= entry.valid_from &&
         std::ranges::none_of(entries_, is_exact);
}

absl::Status ClosedGroups::CheckNoneClosed(GroupId group, Sequence call, const Members& members,
                                           const PeerTable& peers) const {
  const MutexLock lock(mutex_);
  for (const Entry& entry : entries_) {
    const int rank = ToInt(entry.worker.rank);
    if (entry.completed >= call || IndexOf(members, rank) < 0 || !AppliesTo(entry, group)) continue;
    const PeerInfo* member = FindPeer(peers, rank);
    if (member != nullptr && member->identity() == entry.worker) return entry.Error();
  }
  return absl::OkStatus();
}

absl::Status ClosedGroups::CheckCanMatch(GroupId group, const PeerInfo& peer, const Call& transfer,
                                         int own_rank) const {
  const auto matches = [&](const PendingTransfer& pending) {
    return pending.Matches(transfer, own_rank);
  };
  const MutexLock lock(mutex_);
  for (const Entry& entry : entries_) {
    if (entry.worker != peer.identity() || !AppliesTo(entry, group)) continue;
    if (!entry.pending || std::ranges::none_of(*entry.pending, matches)) return entry.Error();
  }
  return absl::OkStatus();
}

}  // namespace ringmend
