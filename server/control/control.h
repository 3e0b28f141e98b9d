// A worker's dealings with its peers over gRPC: joining, probing, and passing on news.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/base/waiter.h"
#include "collectives/link.h"
#include "health/ids.h"
#include "server/config/settings.h"
#include "server/control/peer_health.h"

namespace grpc {
class Service;
}

namespace ringmend {

// How to open a link to one worker.
struct PeerInfo {
  Rank rank{};
  Incarnation incarnation{};
  std::string address;     // HOST:PORT of its gRPC server, as `peers` has it.
  std::string host;        // Equal for workers that can share memory.
  std::string shm_socket;  // Empty if it takes no shm links.
  int tcp_port = 0;        // On the host of `address`; zero if it takes no tcp links.
  Secret secret{};
};

std::string EncodePeerInfo(const PeerInfo& card);
absl::StatusOr<PeerInfo> DecodePeerInfo(const std::string& bytes);

// The calls that a rank completed in groups that it has closed.
struct Finish {
  std::map<GroupId, Sequence> completed;
  bool all = false;  // It has left the job, and completed no call in a group that is not listed.
};

// Thread-safe. It decides who is lost and tells the listener, but aborts nothing itself. Under
// on-failure=continue a verdict is this worker's own: it does not spread, and never names this
// worker.
class Control {
 public:
  // Is called on Control's threads with no lock held, and must not block. Each piece of news comes
  // once, this worker's own announcements excepted. A rank's news of a failure or of its finish
  // arrives before any verdict that its exit could cause.
  class Listener {
   public:
    virtual ~Listener() = default;
    // UNAVAILABLE, blaming `rank`: "lost rank 2 (HOST:PORT): WHAT WAS SEEN". If the others have
    // given up on this worker, or it reaches none of them, `rank` is its own and `cause` ABORTED.
    virtual void OnLost(Rank rank, const absl::Status& cause) = 0;
    virtual void OnFinished(Rank rank, const Finish& finish) = 0;
    virtual void OnGroupFailed(GroupId group, const absl::Status& cause) = 0;
    virtual void OnLetter(Rank from, const std::string& letter) = 0;
    virtual void OnLink(const LinkHello& hello, std::unique_ptr<Link> link) = 0;
    // The last call that this worker has begun in `group`.
    virtual Sequence Begun(GroupId group) = 0;
  };

  // Binds `settings.listen` and serves the peer, health and reflection services, and `services`.
  // If that host's name does not resolve yet, Join binds it.
  // The listener and the services must outlive the result.
  static absl::StatusOr<std::unique_ptr<Control>> Start(
      const Settings& settings, PeerInfo own, Listener& listener,
      const std::vector<grpc::Service*>& services);
  // Stops serving within a bound, after which the listener is not called.
  virtual ~Control() = default;

  // Waits in `waiter` until every rank has appeared with the same settings, logging for whom, and
  // for `join-timeout` at most. Returns the cards by rank. Probing has begun when it returns.
  // Under on-failure=continue, a worker that finds the job running gets the cards of its present
  // members instead, and so not its own.
  virtual absl::StatusOr<std::vector<PeerInfo>> Join(Waiter& waiter) = 0;
  // Replaces the workers that are probed, and that a Rank stands for below. Verdicts that did not
  // spread are forgotten, so one that still holds is reported again.
  virtual void SetMembers(const std::vector<PeerInfo>& members) = 0;
  // Makes the health service answer SERVING.
  virtual void SetReady() = 0;

  // A `grpc` link. It returns at once, and a failure to connect shows as a broken link.
  virtual std::unique_ptr<Link> Dial(Rank peer, const LinkHello& hello) = 0;
  virtual std::unique_ptr<Link> Dial(const PeerInfo& peer, const LinkHello& hello) = 0;

  // Adds a peer that this worker has a link with to those that it probes.
  virtual void Watch(Rank peer) = 0;
  // A link broke: probes `peer` at once.
  virtual void Suspect(Rank peer) = 0;

  // These three reach every worker. The first may name this worker itself.
  virtual void AnnounceLoss(Rank rank, const std::string& seen) = 0;
  virtual void AnnounceFinish(const Finish& finish) = 0;
  virtual void AnnounceFailure(GroupId group, const absl::Status& cause) = 0;
  // Waits until this worker's news and letters are with its live peers, for `failure-timeout`
  // at most. It does not wait for a worker that is known to be lost or finished, and Ctrl-C ends
  // it.
  virtual void Flush() = 0;
  // The same for news alone, and for `patience` at most.
  virtual void FlushNews(absl::Duration patience) = 0;

  // Delivers a few bytes to one peer, once, unless that peer is lost. It returns at once, and
  // letters may overtake one another.
  virtual void Post(Rank to, std::string letter) = 0;
  // One try at that, for any worker, member or not. A letter may have up to a mebibyte.
  virtual void Post(const PeerInfo& to, std::string letter) = 0;

  // Asks which of `members` have not begun `call`, and waits a second at most for the answers.
  virtual std::vector<int> Late(GroupId group, Sequence call, const std::vector<int>& members) = 0;
  // The same question: the last call that each other member has begun, if it answers.
  virtual std::map<int, Sequence> Progress(GroupId group, const std::vector<int>& members) = 0;

  virtual PeerHealth Look() = 0;
};

}  // namespace ringmend
