// Carries the offers and acceptances of send and recv over links, which saves two gRPC calls for
// each transfer.
#pragma once

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "collectives/link.h"
#include "server/group/match_queue.h"

namespace ringmend {

// No thread of its own reads the links. The threads that wait for a match do, and put what arrives
// in the MatchQueue, where it would also come by gRPC. One of them at a time sleeps on the links.
//
// Thread-safe.
class MatchLinks {
 public:
  // The link of one TransferDirection, which owns it.
  class Connection;

  MatchLinks(Messenger& messenger, MatchQueue& matches)
      : messenger_(messenger), matches_(matches) {}

  // What arrives on `link` is from `peer`, for the transfers of `channel`.
  std::shared_ptr<Connection> Add(std::unique_ptr<Link> link, int peer, Channel channel);

  // Posts a kSendOffer or kSendAccept. It goes by gRPC if `connection` is null, broken or full.
  void Post(Connection* connection, Rank peer, const Envelope& envelope);
  // Whether nothing more will arrive on it. What was posted on it may then be lost.
  static bool IsBroken(const Connection& connection);

  // Like WaitQueue::Await on the queue of the MatchQueue. `ready` runs without this object's lock.
  absl::Status Await(absl::FunctionRef<bool()> ready);

 private:
  // Returns whether spinning can speed up the next arrival.
  bool Receive();
  absl::Status Sleep(Waiter& waiter, bool& slept_on_links);

  Messenger& messenger_;
  MatchQueue& matches_;

  Mutex mutex_;  // It also guards the use of every link.
  std::vector<std::weak_ptr<Connection>> connections_ ABSL_GUARDED_BY(mutex_);
  bool armed_ ABSL_GUARDED_BY(mutex_) = false;  // A thread sleeps on the links.
};

}  // namespace ringmend
