// Send and recv, for all of a worker's groups. The sender posts an offer, and the receiver accepts
// it with a ticket. In ticket order, each pair then runs as a broadcast between the two, on a link
// that only this direction uses, so it holds up no collective.
#pragma once

#include <map>
#include <memory>

#include "server/group/closed_groups.h"
#include "server/group/match_queue.h"
#include "server/group/process_group.h"

namespace ringmend {

// Thread-safe.
class PointToPoint {
 public:
  PointToPoint(const Settings& settings, Messenger& messenger, MatchQueue& matches,
               const ClosedGroups& closed_groups)
      : settings_(settings),
        messenger_(messenger),
        matches_(matches),
        closed_groups_(closed_groups) {}

  // Before the first Run.
  void SetPeers(PeerTable peers) { peers_ = std::move(peers); }
  absl::StatusOr<Outcome> Run(ProcessGroup& group, const Call& call, Pager* pager);
  // Makes pending calls check again whether their group has been aborted or their peer has closed.
  void WakeAll() { matches_.wait_queue().Wake(); }
  void CloseLinks(GroupId group);

 private:
  // The transfers of one group from one member to another.
  struct Direction;

  absl::StatusOr<std::shared_ptr<Direction>> DirectionOf(ProcessGroup& group, Verb verb, int peer);
  absl::StatusOr<MatchQueue::Entry> AwaitMatch(ProcessGroup& group, const Call& call);
  absl::Status Transfer(ProcessGroup& group, Direction& direction, const Call& call,
                        uint64_t ticket, Pager* pager);

  const Settings& settings_;
  Messenger& messenger_;
  MatchQueue& matches_;
  const ClosedGroups& closed_groups_;
  PeerTable peers_;

  Mutex mutex_;
  std::map<GroupId, std::map<std::pair<Verb, int>, std::shared_ptr<Direction>>> directions_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
