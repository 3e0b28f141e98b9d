// The Messenger over gRPC. It numbers and retries its messages, and drops duplicates that arrive.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <set>

#include "server/control/messenger.h"
#include "server/control/prober.h"
#include "server/rpc/peer_client.h"

namespace ringmend {

class ReliableSender final : public Messenger {
 public:
  // `limit` is the deadline of one attempt. `prober` says which receivers are lost.
  ReliableSender(Identity self, const PeerDirectory& directory, PeerClient& client, Prober& prober,
                 absl::Duration limit)
      : self_(self), directory_(directory), client_(client), prober_(prober), limit_(limit) {}

  void PostReliably(Rank to, const Envelope& envelope) override;
  void PostOnce(const PeerInfo& to, const PeerMessage& message) override { Send(to, message, 0); }
  std::map<int, CallProgress> Progress(GroupId group, const Members& members) override;

  // Waits until no message to a live worker is in flight. False if `limit` passed first.
  bool Flush(absl::Duration limit);
  // For the receiving side: false if `request` has arrived before.
  bool IsNew(const v1::PostRequest& request);

 private:
  // The numbers of the messages that have arrived from one worker.
  struct Received {
    uint64_t oldest = 0;
    std::set<uint64_t> numbers;  // From `oldest` on.
  };

  void Send(const PeerInfo& to, const PeerMessage& message, int retries);
  void Attempt(const PeerInfo& to, const std::shared_ptr<const v1::PostRequest>& request,
               int retries, PeerClient::IfDown if_down);

  const Identity self_;
  const PeerDirectory& directory_;
  PeerClient& client_;
  Prober& prober_;
  const absl::Duration limit_;

  Mutex mutex_;
  std::condition_variable_any delivered_;
  uint64_t next_number_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Identity> in_flight_ ABSL_GUARDED_BY(mutex_);  // Receivers, by number.
  std::map<Identity, Received> received_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
