// A worker's gRPC server and clients, and the three parts that use them: the Joiner, the Prober and
// the Messenger. The worker, its groups and its links reach gRPC only through this interface.
#pragma once

#include <memory>
#include <vector>

#include "collectives/base/waiter.h"
#include "server/control/messenger.h"
#include "server/control/prober.h"

namespace grpc {
class Service;
}

namespace ringmend {

// The answer to workers that want to join a running job.
struct RankAssignment {
  std::string redirect;  // If not empty, the address of the member that they must ask instead.
  std::vector<int> ranks;
  PeerTable members;
};

// Thread-safe.
class ControlPlane {
 public:
  // Is called on the gRPC threads too, under the same rules.
  class Listener : public Prober::Listener {
   public:
    virtual void OnMessage(Rank from, PeerMessage message) = 0;
    virtual void OnLink(const LinkHello& hello, std::unique_ptr<Link> link) = 0;
    virtual CallProgress ProgressIn(GroupId group) = 0;
    virtual absl::StatusOr<RankAssignment> AssignRanks(int count) = 0;
  };

  // The listener is not called before Serve. It and `settings` must outlive Stop.
  static std::unique_ptr<ControlPlane> Create(const Settings& settings, const PeerInfo& own,
                                              Listener& listener);
  virtual ~ControlPlane() = default;

  // Binds `settings.listen` and serves the peer, health and reflection services, and `services`.
  // If that host's name does not resolve yet, Join binds it.
  virtual absl::Status Serve(const std::vector<grpc::Service*>& services) = 0;
  // Waits in `waiter`, for `join-timeout` at most, until every rank has appeared with the same
  // settings. Probing has begun when it returns. Under on-failure=continue, a worker that finds the
  // job running gets its current members instead, and so is not in the result.
  virtual absl::StatusOr<PeerTable> Join(Waiter& waiter) = 0;
  // Sets what the gRPC health service answers.
  virtual void SetServing(bool serving) = 0;

  virtual Prober& prober() = 0;
  virtual Messenger& messenger() = 0;
  // A `grpc` link. It waits only for the resolver, and a failure to connect breaks the link.
  virtual std::unique_ptr<Link> Dial(const PeerInfo& peer, const LinkHello& hello) = 0;

  // Waits until this worker's notices and messages have reached its live peers, for
  // `failure-timeout` at most. Ctrl-C ends the wait.
  virtual void Flush() = 0;
  // Stops serving within a bound, after which the listener is not called. It must precede
  // destruction, and nothing else may follow it. gRPC may go on shutting down afterwards, and
  // `services`, which owns those given to Serve, is kept until it is done.
  virtual void Stop(std::shared_ptr<void> services) = 0;
};

}  // namespace ringmend
