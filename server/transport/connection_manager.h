// Opens the best link to each peer. Of two workers the lower rank dials, and the link waits at the
// other until a call asks for it.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "collectives/acceptor.h"
#include "collectives/host/algorithm_selector.h"
#include "server/config/settings.h"
#include "server/control/control.h"
#include "server/transport/wait_queue.h"

namespace ringmend {

// Thread-safe, once Listen has returned.
class ConnectionManager {
 public:
  // With one peer.
  struct Traffic {
    std::atomic<const char*> link = "";  // The kind of the last one that was opened.
    std::atomic<int64_t> slept = 0;      // See Link.
  };

  explicit ConnectionManager(const Settings& settings)
      : settings_(settings), traffic_(settings.peers.size()) {}

  const Traffic& traffic(int rank) const { return traffic_[rank]; }

  // Opens the sockets that the `transport` setting needs, and fills in the card. After an error
  // the card is still good for all other transports.
  absl::Status Listen();
  void StopListening();
  const PeerInfo& card() const { return card_; }

  // Fails if `transport` cannot join this worker to one of `cards`.
  absl::Status CheckReach(const std::vector<PeerInfo>& cards) const;
  // `cards` are those of the whole job, in any order, and must include every member's.
  Placement Place(const Members& members, const std::vector<PeerInfo>& cards) const;

  // Both ends name the same `channel`. An error is the waiter's, a LinkFailure or
  // RESOURCE_EXHAUSTED.
  absl::StatusOr<std::unique_ptr<Link>> Open(Control& control, const PeerInfo& peer,
                                             uint64_t channel, Waiter& waiter);
  void Park(const LinkHello& hello, std::unique_ptr<Link> link);
  // Closes the links that wait on lower channels.
  void DiscardBefore(uint64_t channel);

  // For a link whose dialler is not known in advance. Accept sleeps once at most, and returns null
  // if no link has come.
  absl::StatusOr<std::unique_ptr<Link>> Dial(Control& control, const PeerInfo& peer,
                                             const LinkHello& hello, Waiter& waiter);
  absl::StatusOr<std::unique_ptr<Link>> Accept(uint64_t channel, Waiter& waiter, int& from);

 private:
  bool UsesShm() const;
  absl::StatusOr<std::unique_ptr<Link>> Await(const PeerInfo& peer, uint64_t channel,
                                              Waiter& waiter);

  const Settings& settings_;
  std::vector<Traffic> traffic_;  // By rank.
  PeerInfo card_;
  WaitQueue wait_queue_;

  absl::Mutex mutex_;
  // By channel and dialler.
  std::map<std::pair<uint64_t, int64_t>, std::unique_ptr<Link>> parked_ ABSL_GUARDED_BY(mutex_);
  std::set<Incarnation> without_tcp_ ABSL_GUARDED_BY(mutex_);

  std::unique_ptr<Acceptor> shm_;
  std::unique_ptr<Acceptor> tcp_;
};

}  // namespace ringmend
