// The sends of one member of a group to another: their link, and their order on it.
#pragma once

#include <functional>
#include <memory>

#include "server/group/match_links.h"
#include "server/group/process_group.h"

namespace ringmend {

// The receiver hands out tickets as it matches sends, and both ends run the transfers in that
// order.
struct TransferDirection {
  // Each time that a transfer fails in a group that goes on, both ends replace the direction with
  // one of the next `generation`, so that offers and bytes of the failed one are never taken.
  TransferDirection(ProcessGroup& owner, const PeerTable& peers, int own_rank, int peer_rank,
                    bool is_sender, uint64_t number,
                    const std::function<absl::Status(TransferDirection&, absl::Duration)>& check)
      : group(owner),
        own(*FindPeer(peers, own_rank)),
        peer(*FindPeer(peers, peer_rank)),
        sends(is_sender),
        generation(number),
        channel(ChannelOf(group.id(), sends ? own : peer, sends ? peer : own, generation)),
        waiter([this, check](absl::Duration waited) { return check(*this, waited); }),
        communicators(group.NewCommunicators(
            {channel, Members({std::min(own_rank, peer_rank), std::max(own_rank, peer_rank)})},
            peers, waiter)) {}

  // A rank that has been replaced or admitted again has other channels than before.
  static Channel ChannelOf(GroupId id, const PeerInfo& sender, const PeerInfo& receiver,
                           uint64_t generation) {
    uint64_t hash = generation;
    for (const PeerInfo* end : {&sender, &receiver})
      hash = Mix(Mix(hash, ToInt(end->rank) + 1), static_cast<uint64_t>(end->since));
    return {id, hash | Channel::kFirstTransfer};
  }

  // That of `match_link`.
  Channel MatchChannel() const {
    return {channel.group, Mix(channel.number, 0) | Channel::kFirstTransfer};
  }

  ProcessGroup& group;
  const PeerInfo own;
  const PeerInfo peer;
  const bool sends;
  const uint64_t generation;
  const Channel channel;

  // PointToPoint's lock guards these.
  uint64_t next_ticket = 0;
  uint64_t serving = 0;  // The call with this ticket owns the members below.
  absl::Status failure;
  std::shared_ptr<MatchLinks::Connection> match_link;  // From the second transfer on.

  const Call* call = nullptr;
  CallTimeout timeout;
  bool broken = false;
  Waiter waiter;
  std::unique_ptr<EpochCommunicators> communicators;
};

}  // namespace ringmend
