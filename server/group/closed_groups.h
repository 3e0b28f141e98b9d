// Which other ranks have closed which groups, and after how many calls. A call that needs such a
// rank fails at once, and names it.
#pragma once

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/call.h"
#include "server/control/prober.h"

namespace ringmend {

// Thread-safe.
class ClosedGroups {
 public:
  void Add(const PeerInfo& peer, const CloseNotice& notice) {
    const MutexLock lock(mutex_);
    entries_.push_back({ToInt(peer.rank), peer.address, notice});
  }

  // UNAVAILABLE if one of `members` closed `group` before it completed `call`. Only the first is
  // named, since the others may have closed because of the error that it caused.
  absl::Status CheckNoneClosed(GroupId group, Sequence call, const Members& members) const {
    const MutexLock lock(mutex_);
    for (const Entry& entry : entries_) {
      if (entry.ClosedBefore(group, call) && IndexOf(members, entry.rank) >= 0)
        return entry.Error();
    }
    return absl::OkStatus();
  }

  // UNAVAILABLE if none of `ranks` can match `transfer`, a call of `own_rank`: each has closed
  // `group`, or is closing it and waits for no such call.
  absl::Status CheckAnyCanMatch(GroupId group, const std::vector<int>& ranks, const Call& transfer,
                                int own_rank) const {
    const auto matches = [&](const PendingTransfer& pending) {
      return pending.Matches(transfer, own_rank);
    };
    const MutexLock lock(mutex_);
    for (const int rank : ranks) {
      const auto closed = std::ranges::find_if(entries_, [&](const Entry& entry) {
        return entry.rank == rank && entry.ClosedBefore(group, Sequence{UINT64_MAX}) &&
               !(entry.notice.pending && std::ranges::any_of(*entry.notice.pending, matches));
      });
      if (closed == entries_.end()) return absl::OkStatus();
      if (ranks.size() == 1) return closed->Error();
    }
    return Blaming(absl::UnavailableError(NameRanks(ranks) + " have finished"), ranks);
  }

 private:
  struct Entry {
    bool ClosedBefore(GroupId group, Sequence call) const {
      const auto found = notice.completed.find(group);
      return found != notice.completed.end() ? found->second < call
                                             : notice.all && Sequence{} < call;
    }
    absl::Status Error() const {
      return Blaming(
          absl::UnavailableError(absl::StrCat("rank ", rank, " has finished (", address, ")")),
          {rank});
    }

    int rank = 0;
    std::string address;
    CloseNotice notice;
  };

  mutable Mutex mutex_;
  std::vector<Entry> entries_ ABSL_GUARDED_BY(mutex_);  // In the order of their arrival.
};

}  // namespace ringmend
