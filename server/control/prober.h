// Runs the failure detector for a worker, and gossips losses, closes and failures of groups.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "collectives/pending_transfer.h"
#include "health/detector/monitor.h"
#include "health/membership/view.h"
#include "server/config/settings.h"
#include "server/control/peer_directory.h"

namespace ringmend {

// Says that a rank has closed groups, or has begun to, and how many calls it completed in each.
struct CloseNotice {
  std::map<GroupId, Sequence> completed;
  bool all = false;  // It has left the job, and completed no call in a group that is not listed.
  // Set while it is closing one group: the sends and receives that it still waits for.
  std::optional<std::vector<PendingTransfer>> pending;
  std::vector<int>
      members;  // Of the one subgroup that it is about, or empty. Others may ignore it.
  // The worker loss that had ended that subgroup. Under on-failure=continue this notice can
  // overtake the decision about the worker loss, and the rank that closes must not be blamed for
  // it.
  absl::Status cause;
};

// What this worker knows of every rank, for `ringmend status` and the metrics.
struct PeerHealth {
  enum class State : uint8_t {
    kOk,
    kUnprobed,  // By this worker; others do probe it.
    kSilent,    // For half the failure timeout.
    kAbsent,    // It has not joined, or is no longer a member.
    kLost,
    kFinished,
  };
  struct Entry {
    int rank = 0;
    std::string address;
    State state = State::kAbsent;
    std::string note;
    std::optional<absl::Duration> round_trip;
  };

  std::vector<Entry> ranks;
  uint64_t losses = 0;  // Under on-failure=continue, members that were removed for any reason.
};

// Thread-safe. It decides who is lost and tells the listener, but aborts nothing itself. Under
// on-failure=continue a verdict stays local: it is not gossiped, and never names this worker.
class Prober {
 public:
  // Is called on the health thread with no lock held, and must not block. Each event comes once,
  // and this worker's own announcements do not come at all. A rank's notice of a failure or of its
  // close arrives before any verdict that its exit could cause.
  class Listener {
   public:
    virtual ~Listener() = default;
    // `cause` is UNAVAILABLE: "lost rank 2 (HOST:PORT): REASON". If the others have declared this
    // worker lost, or it reaches none of them, the rank is its own and `cause` is ABORTED.
    virtual void OnLost(const WorkerLoss& loss, const absl::Status& cause) = 0;
    virtual void OnClosed(const PeerInfo& peer, const CloseNotice& notice) = 0;
    virtual void OnGroupFailed(GroupId group, const absl::Status& cause) = 0;
    // Once in each probe interval for which this process has run.
    virtual void OnTick() = 0;
  };

  // What it needs from the network. None of these may block.
  class Network {
   public:
    using ProbeDone = std::function<void(const std::variant<ProbeReply, ProbeError>&)>;

    virtual ~Network() = default;
    virtual void SendProbe(const std::string& address, const Probe& probe, ProbeDone done) = 0;
    // Cancels the RPCs to `address`, so that the next one makes a new connection.
    virtual void Disconnect(const std::string& address) = 0;
    // Breaks the `grpc` links with `rank`, so that nothing waits for it.
    virtual void BreakLinks(Rank rank) = 0;
  };

  Prober(const Settings& settings, Identity self, PeerDirectory& directory, Network& network,
         Listener& listener);
  // Ends the health thread, after which neither the listener nor the network is called from it.
  void Stop() { monitor_.Stop(); }

  // Replaces the members, here and in the directory. Local verdicts are forgotten, so one that
  // still holds is reported again.
  void SetMembers(const PeerTable& members);
  // Adds a peer that this worker has a link with to those that it probes.
  void Watch(Rank peer);
  // Probes `peer` at once, because a link to it broke or another worker has lost it.
  void Suspect(Rank peer);
  ProbeReply OnProbe(const Probe& probe);

  // These three reach every worker. AnnounceLoss may name this worker itself, and returns the cause
  // that OnLost is given elsewhere.
  absl::Status AnnounceLoss(Rank rank, const std::string& reason);
  void AnnounceClose(const CloseNotice& notice);
  void AnnounceFailure(GroupId group, const absl::Status& cause);
  // Waits until the live neighbours have all notices. False if `limit` passed first.
  bool Flush(absl::Duration limit) { return monitor_.Flush(limit); }

  bool IsGone(Identity worker);
  PeerHealth Health();

 private:
  void Announce(const Notice& notice);
  void Send(const Probe& probe);
  void Deliver(const Notice& notice);
  absl::Status CauseOfLoss(const PeerInfo& peer, const std::string& reason) const;

  const Settings& settings_;
  const Identity self_;
  PeerDirectory& directory_;
  Network& network_;
  Listener& listener_;
  uint64_t closes_ = 0;
  Monitor monitor_;
};

}  // namespace ringmend
