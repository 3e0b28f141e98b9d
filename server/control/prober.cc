#include "server/control/prober.h"

#include "collectives/base/errors.h"
#include "collectives/base/waiter.h"
#include "server/control/peer_codec.h"

namespace ringmend {

Prober::Prober(const Settings& settings, Identity self, PeerDirectory& directory, Network& network,
               Listener& listener)
    : settings_(settings),
      self_(self),
      directory_(directory),
      network_(network),
      listener_(listener),
      monitor_(self,
               {settings.probe_interval, settings.failure_timeout,
                settings.on_failure == OnFailure::kAbort},
               {.clock = Uptime,
                .send = [this](const Probe& probe) { Send(probe); },
                .report = [this](const Notice& notice) { Deliver(notice); },
                .tick = [this] { listener_.OnTick(); }}) {}

void Prober::SetMembers(const PeerTable& members) {
  std::vector<Identity> identities;
  for (const PeerInfo& member : *members) {
    identities.push_back(member.identity());
    // A replacement may have its predecessor's name on another machine.
    const PeerInfo before = directory_.Find(member.rank);
    if (directory_.members() && before.incarnation != member.incarnation) {
      network_.Disconnect(before.address);
    }
  }
  directory_.SetMembers(members);
  monitor_.Use([&](Detector& detector, absl::Duration now) {
    detector.SetMembers(std::move(identities), now);
  });
}

void Prober::Watch(Rank peer) {
  monitor_.Use([peer](Detector& detector, absl::Duration) { detector.Watch(peer); });
}

void Prober::Suspect(Rank peer) {
  monitor_.Use([peer](Detector& detector, absl::Duration) { detector.Suspect(peer); });
}

ProbeReply Prober::OnProbe(const Probe& probe) {
  ProbeReply reply;
  monitor_.Use(
      [&](Detector& detector, absl::Duration now) { reply = detector.OnProbe(probe, now); });
  return reply;
}

absl::Status Prober::AnnounceLoss(Rank rank, const std::string& reason) {
  const PeerInfo peer = directory_.Find(rank);
  Announce({Notice::Kind::kLost, peer.identity(), 0, reason});
  if (rank != self_.rank) network_.BreakLinks(rank);
  return CauseOfLoss(peer, reason);
}

void Prober::AnnounceClose(const CloseNotice& notice) {
  const std::string body = Pack(notice).SerializeAsString();
  // The number is drawn under the monitor's lock, so that the notices are in its order.
  monitor_.Use([&](Detector& detector, absl::Duration) {
    detector.Announce(
        {notice.all ? Notice::Kind::kLeft : Notice::Kind::kClosed, self_, ++closes_, body});
  });
}

void Prober::AnnounceFailure(GroupId group, const absl::Status& cause) {
  Announce(
      {Notice::Kind::kFailed, {}, static_cast<uint64_t>(group), Pack(cause).SerializeAsString()});
}

void Prober::Announce(const Notice& notice) {
  monitor_.Use([&](Detector& detector, absl::Duration) { detector.Announce(notice); });
}

bool Prober::IsGone(Identity worker) {
  bool gone = false;
  monitor_.Use([&](Detector& detector, absl::Duration) { gone = detector.IsGone(worker); });
  return gone;
}

void Prober::Send(const Probe& probe) {
  const auto done = [this, peer = probe.to](const std::variant<ProbeReply, ProbeError>& result) {
    monitor_.Use([&](Detector& detector, absl::Duration now) {
      const auto* reply = std::get_if<ProbeReply>(&result);
      reply != nullptr ? detector.OnReply(peer, *reply, now)
                       : detector.OnError(peer, std::get<ProbeError>(result), now);
    });
  };
  network_.SendProbe(directory_.Find(probe.to.rank).address, probe, done);
}

void Prober::Deliver(const Notice& notice) {
  if (notice.kind == Notice::Kind::kFailed) {
    return listener_.OnGroupFailed(GroupId{notice.number}, Unpack(Parse<v1::Failure>(notice.body)));
  }
  const PeerInfo peer = directory_.Find(notice.subject.rank);
  if (peer.identity() != notice.subject) return;
  if (notice.kind != Notice::Kind::kLost) {
    CloseNotice closed = Unpack(Parse<v1::Completed>(notice.body));
    closed.all = notice.kind == Notice::Kind::kLeft;
    return listener_.OnClosed(peer, closed);
  }
  listener_.OnLost({peer.rank, notice.body}, CauseOfLoss(peer, notice.body));
  network_.BreakLinks(peer.rank);
  network_.Disconnect(peer.address);
}

absl::Status Prober::CauseOfLoss(const PeerInfo& peer, const std::string& reason) const {
  const int rank = ToInt(peer.rank);
  const std::string name = NameWorker(settings_, rank, peer.address);
  return Blaming(peer.identity() == self_
                     ? absl::AbortedError(absl::StrCat(name, " is out of the job: ", reason))
                     : absl::UnavailableError(absl::StrCat("lost ", name, ": ", reason)),
                 {rank});
}

PeerHealth Prober::Health() {
  using State = PeerHealth::State;
  PeerHealth health;
  for (int rank = 0; std::cmp_less(rank, settings_.peers.size()); ++rank) {
    const PeerInfo peer = directory_.Find(Rank{rank});
    const bool is_joining = !directory_.members() && peer.incarnation != Incarnation{};
    health.ranks.push_back({rank, peer.address, is_joining ? State::kUnprobed : State::kAbsent});
  }
  health.ranks[settings_.rank].state = State::kOk;
  monitor_.Use([&](Detector& detector, absl::Duration) {
    health.losses = detector.departures();
    for (const Identity& member : detector.members()) {
      PeerHealth::Entry& entry = health.ranks[ToInt(member.rank)];
      const Notice* departure = detector.DepartureOf(member);
      if (departure != nullptr && departure->kind == Notice::Kind::kLeft) {
        entry.state = State::kFinished;
      } else if (detector.IsGone(member)) {
        entry.state = State::kLost;
        if (departure != nullptr) entry.note = departure->body;
        if (departure != nullptr) ++health.losses;
      } else if (member != self_) {
        entry.state = State::kUnprobed;
      }
    }
    for (const NeighbourStatus& neighbour : detector.NeighbourStatuses()) {
      if (detector.IsGone(neighbour.peer)) continue;
      PeerHealth::Entry& entry = health.ranks[ToInt(neighbour.peer.rank)];
      entry.round_trip = neighbour.round_trip;
      entry.state = neighbour.suspected ? State::kSilent : State::kOk;
    }
  });
  std::erase_if(health.ranks, [&](const auto& entry) { return entry.address.empty(); });
  return health;
}

}  // namespace ringmend
