#include "server/group/point_to_point.h"

namespace ringmend {

struct PointToPoint::Direction {
  Direction(ProcessGroup& group, const ClosedGroups& closed_groups, int rank, int peer)
      : waiter([this, &group, &closed_groups, rank, peer](absl::Duration waited) {
          RINGMEND_TRY(group.waiter().status());
          // Until the link breaks, what the peer sent before it closed may still arrive.
          if (broken) RINGMEND_TRY(closed_groups.CheckAnyCanMatch(group.id(), {peer}, *call, rank));
          return timeout.Check(waited, [peer] { return std::vector{peer}; });
        }) {}

  std::atomic<uint64_t> next_ticket = 0;  // Only the receiver hands them out.
  std::atomic<uint64_t> serving = 0;      // The call with this ticket owns the members below.
  const Call* call = nullptr;
  CallTimeout timeout;
  bool broken = false;
  Waiter waiter;
  std::unique_ptr<EpochCommunicators> communicators;
};

absl::StatusOr<std::shared_ptr<PointToPoint::Direction>> PointToPoint::DirectionOf(
    ProcessGroup& group, Verb verb, int peer) {
  const MutexLock lock(mutex_);
  // Otherwise it could be added after CloseLinks, and outlive its group.
  RINGMEND_TRY(group.waiter().status());
  std::shared_ptr<Direction>& direction = directions_[group.id()][{verb, peer}];
  if (direction) return direction;
  const int sender = verb == Verb::kSend ? settings_.rank : peer;
  const int receiver = verb == Verb::kSend ? peer : settings_.rank;
  const uint64_t channel = Mix(Mix(static_cast<uint64_t>(group.id()), sender + 1), receiver + 1);
  const Members pair({std::min(sender, receiver), std::max(sender, receiver)});
  direction = std::make_shared<Direction>(group, closed_groups_, settings_.rank, peer);
  direction->communicators =
      group.NewCommunicators({group.id(), channel, pair}, peers_, direction->waiter);
  return direction;
}

void PointToPoint::CloseLinks(GroupId group) {
  // They are destroyed after the lock is released, since that can wait for the NCCL watchdog.
  mutex_.lock();
  const auto closed = directions_.extract(group);
  mutex_.unlock();
}

absl::StatusOr<Outcome> PointToPoint::Run(ProcessGroup& group, const Call& call, Pager* pager) {
  RINGMEND_TRY(group.waiter().status());
  const bool sends = call.verb == Verb::kSend;
  Envelope own{.channel = static_cast<uint64_t>(group.id()), .tag = call.tag};
  if (sends) messenger_.PostReliably(Rank{call.root}, own);

  const absl::StatusOr<MatchQueue::Entry> match = AwaitMatch(group, call);
  absl::Status status = match.status();
  if (match.ok()) {
    RINGMEND_ASSIGN(const auto direction, DirectionOf(group, call.verb, match->from));
    own.kind = Envelope::Kind::kSendAccept;
    own.ticket = sends ? match->envelope.ticket : direction->next_ticket++;
    if (!sends) messenger_.PostReliably(Rank{match->from}, own);
    status = Transfer(group, *direction, call, own.ticket, pager);
    if (status.ok()) return Outcome{sends ? group.members() : Members({match->from})};
  }
  // A peer that has closed fails only this call: the others may go on with their own transfers.
  if (match.ok() || !absl::IsUnavailable(status)) status = group.policy().Fail(status);
  return Extended(status, absl::StrCat("; in ", Describe(call)));
}

absl::StatusOr<MatchQueue::Entry> PointToPoint::AwaitMatch(ProcessGroup& group, const Call& call) {
  std::vector<int> peers = {call.root};
  if (call.root == kAnySource) {
    const Members members = group.members();
    peers.assign(members.begin(), members.end());
    std::erase(peers, settings_.rank);
  }
  CallTimeout timeout(settings_, call);
  Waiter waiter([&](absl::Duration waited) {
    RINGMEND_TRY(group.waiter().status());
    RINGMEND_TRY(closed_groups_.CheckAnyCanMatch(group.id(), peers, call, settings_.rank));
    return timeout.Check(waited, [&] { return peers; });
  });
  const auto kind =
      call.verb == Verb::kSend ? Envelope::Kind::kSendAccept : Envelope::Kind::kSendOffer;
  return matches_.Await({kind, static_cast<uint64_t>(group.id()), call.tag}, peers, waiter);
}

absl::Status PointToPoint::Transfer(ProcessGroup& group, Direction& direction, const Call& call,
                                    uint64_t ticket, Pager* pager) {
  WaitQueue& wait_queue = matches_.wait_queue();
  if (direction.serving != ticket) {
    // This needs no timeout: the transfers ahead have theirs, and a failure of one ends the group.
    Waiter waiter([&](absl::Duration) { return group.waiter().status(); });
    RINGMEND_TRY(wait_queue.Await(waiter, [&] { return direction.serving == ticket; }));
  }
  {
    const WaitQueue::Registration registration(wait_queue, direction.waiter);
    direction.call = &call;
    direction.timeout = CallTimeout(settings_, call);
    const absl::Status status = direction.communicators->Run(call, ticket + 1, pager);
    direction.broken = !status.ok();
    if (direction.broken) return group.policy().Diagnose(status, direction.waiter);
  }
  ++direction.serving;
  wait_queue.Wake();
  return absl::OkStatus();
}

}  // namespace ringmend
