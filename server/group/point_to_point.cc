// Send and receive. Once the two are matched, they are a broadcast in a group of two.
#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/signature.h"
#include "server/group/abort_policy.h"

namespace ringmend {
namespace {

constexpr Sequence kEver{std::numeric_limits<uint64_t>::max()};

}  // namespace

struct StrictTeam::Lane {
  Lane(StrictTeam& process_group, int sender, int receiver, int peer)
      : waiter([this, &process_group, peer](absl::Duration waited) {
          if (process_group.waiter_.aborted()) return process_group.waiter_.status();
          // Until the link breaks, what the peer sent before it finished may still come.
          const std::vector<int> gone = broken ? process_group.site_.finishes.Before(
                                                     process_group.id_, kEver, Members({peer}))
                                               : std::vector<int>();
          if (!gone.empty()) return process_group.HasFinished(gone);
          return patience.Check(waited, [peer] { return std::vector{peer}; });
        }),
        pair({std::min(sender, receiver), std::max(sender, receiver)}),
        channel(Mix(Mix(static_cast<uint64_t>(process_group.id_), sender + 1), receiver + 1)),
        host(process_group.NewCommunicator(pair, channel, waiter)) {}

  Communicator& CommunicatorFor(const Call& call, StrictTeam& process_group) {
    if (!OnGpu(call)) return *host;
    if (!gpu) {
      gpu = process_group.site_.gpus.NewCommunicator(
          {process_group.id_, channel, pair, process_group.site_.cards}, *host, waiter);
    }
    return *gpu;
  }

  std::atomic<uint64_t> issued = 0;   // Tickets, by the receiver.
  std::atomic<uint64_t> serving = 0;  // Its holder owns the rest.
  CallTimeout patience;
  bool broken = false;
  Waiter waiter;
  const Members pair;
  const uint64_t channel;
  const std::unique_ptr<HostCommunicator> host;
  std::unique_ptr<NcclCommunicator> gpu;
};

std::shared_ptr<StrictTeam::Lane> StrictTeam::LaneWith(Verb verb, int peer) {
  const int rank = site_.settings.rank;
  absl::MutexLock lock(&mutex_);
  std::shared_ptr<Lane>& lane = lanes_[{verb, peer}];
  if (!lane) {
    lane = verb == Verb::kSend ? std::make_shared<Lane>(*this, rank, peer, peer)
                               : std::make_shared<Lane>(*this, peer, rank, peer);
  }
  return lane;
}

absl::StatusOr<Outcome> StrictTeam::Transfer(const Call& call, Pager* pager) {
  if (waiter_.aborted()) return waiter_.status();
  const bool sends = call.verb == Verb::kSend;
  MatchQueue::Envelope envelope{.tag = call.tag, .group = id_};
  if (sends) site_.control->Post(Rank{call.root}, envelope.AsLetter());

  CallTimeout patience(site_.settings, call);
  Waiter waiter([&](absl::Duration waited) { return OverseeMatch(call, patience, waited); });
  std::optional<MatchQueue::Arrival> match;
  absl::Status status = site_.wait_queue.Await(waiter, [&] {
    const MatchQueue::Kind kind = sends ? MatchQueue::Kind::kAccept : MatchQueue::Kind::kOffer;
    match = site_.match_queue.Take(kind, id_, call.root, call.tag);
    return match && IndexOf(members_, match->from) >= 0;
  });

  if (status.ok() && match) {
    if (!sends) {
      envelope.kind = MatchQueue::Kind::kAccept;
      envelope.ticket = LaneWith(call.verb, match->from)->issued++;
      site_.control->Post(Rank{match->from}, envelope.AsLetter());
    }
    status = Carry(call, match->from, sends ? match->envelope.ticket : envelope.ticket, pager);
    if (status.ok()) return Outcome{sends ? members_ : Members({match->from})};
  }
  // Members that remain may go on with transfers among themselves, after one has finished.
  if (match || !absl::IsUnavailable(status)) status = Fail(status);
  return Extended(status, absl::StrCat("; in ", Describe(call)));
}

absl::Status StrictTeam::OverseeMatch(const Call& call, CallTimeout& patience,
                                      absl::Duration waited) {
  if (waiter_.aborted()) return waiter_.status();
  std::vector<int> awaited = {call.root};
  if (call.root == kAnySource) {
    awaited.assign(members_.begin(), members_.end());
    std::erase(awaited, site_.settings.rank);
  }
  if (site_.finishes.Before(id_, kEver, Members(awaited)).size() == awaited.size()) {
    return HasFinished(awaited);
  }
  return patience.Check(waited, [&] { return awaited; });
}

absl::Status StrictTeam::Carry(const Call& call, int peer, uint64_t ticket, Pager* pager) {
  const std::shared_ptr<Lane> lane = LaneWith(call.verb, peer);
  if (lane->serving != ticket) {
    // The transfers ahead have their own timeouts, and a failure of one ends the group.
    Waiter waiter([this](absl::Duration) { return waiter_.status(); });
    RINGMEND_TRY(site_.wait_queue.Await(waiter, [&] { return lane->serving == ticket; }));
  }
  {
    const WaitQueue::Place place(site_.wait_queue, lane->waiter);
    lane->patience = CallTimeout(site_.settings, call);
    const absl::Status status = lane->CommunicatorFor(call, *this).Run(call, ticket + 1, pager);
    lane->broken = !status.ok();
    if (lane->broken) return AwaitVerdict(status, lane->waiter);
  }
  ++lane->serving;
  site_.wait_queue.Wake();
  return absl::OkStatus();
}

}  // namespace ringmend
