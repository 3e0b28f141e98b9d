// How to reach the other workers.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/base/mutex.h"
#include "collectives/link.h"
#include "health/ids.h"

namespace ringmend {

// What a worker announces about itself when it joins.
struct PeerInfo {
  Identity identity() const { return {rank, incarnation}; }

  Rank rank{};
  Incarnation incarnation{};
  std::string address;     // HOST:PORT of its gRPC server, as `peers` has it.
  std::string host;        // Equal for workers that can share memory.
  std::string shm_socket;  // Empty if it accepts no shm links.
  int tcp_port = 0;        // On the host of `address`; zero if it accepts no tcp links.
  Secret secret{};         // A worker that opens a link to it must present this.
  Epoch since{1};          // When it became a member. This comes from the view, and is not sent.
};

// The members of the job in one epoch, in rank order.
using PeerTable = std::shared_ptr<const std::vector<PeerInfo>>;

// Null if the table has no such rank.
inline const PeerInfo* FindPeer(const PeerTable& peers, int rank) {
  const auto found = std::ranges::lower_bound(*peers, Rank{rank}, {}, &PeerInfo::rank);
  return found != peers->end() && found->rank == Rank{rank} ? &*found : nullptr;
}

// These two are defined in peer_codec.cc.
std::string EncodePeerInfo(const PeerInfo& peer);
absl::StatusOr<PeerInfo> DecodePeerInfo(const std::string& bytes);

// The latest PeerInfo of each rank. Thread-safe.
class PeerDirectory {
 public:
  // `addresses` has one for each rank. They are used for ranks that have not been heard from.
  explicit PeerDirectory(const std::vector<std::string>& addresses) {
    for (const std::string& address : addresses) {
      peers_.push_back({.rank = Rank{static_cast<int>(peers_.size())}, .address = address});
    }
  }

  // A rank that the job does not have gets an empty address.
  PeerInfo Find(Rank rank) const {
    const MutexLock lock(mutex_);
    const auto index = static_cast<size_t>(ToInt(rank));
    return index < peers_.size() ? peers_[index] : PeerInfo{rank};
  }

  void Update(const PeerInfo& peer) {
    const MutexLock lock(mutex_);
    peers_.at(ToInt(peer.rank)) = peer;
  }

  // The job's current members. Null while it is forming.
  PeerTable members() const {
    const MutexLock lock(mutex_);
    return members_;
  }

  void SetMembers(PeerTable members) {
    for (const PeerInfo& member : *members) Update(member);
    const MutexLock lock(mutex_);
    members_ = std::move(members);
  }

 private:
  mutable Mutex mutex_;
  std::vector<PeerInfo> peers_ ABSL_GUARDED_BY(mutex_);
  PeerTable members_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
