// Letters between workers.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "health/detector/probe.h"
#include "server/control/control.h"
#include "server/rpc/peer_client.h"

namespace ringmend {

// Thread-safe.
class ReliableSender {
 public:
  enum class Effort : uint8_t { kOnce, kInsist };

  // `limit` is for one try. It stops caring for a letter whose addressee `is_gone`.
  ReliableSender(Identity self, PeerClient& client, absl::Duration limit,
                 std::function<bool(Identity)> is_gone)
      : self_(self), client_(client), limit_(limit), is_gone_(std::move(is_gone)) {}

  void Send(const PeerInfo& to, std::string letter, Effort effort);
  // Waits until no letter that matters is on its way. False if `limit` passed first.
  bool Flush(absl::Duration limit);

  // Whether a letter that has come was not here before.
  bool IsNew(const v1::PostRequest& request);

 private:
  struct Sender {
    uint64_t oldest = 0;
    std::set<uint64_t> seen;  // From `oldest` on.
  };

  void Try(const PeerInfo& to, const std::shared_ptr<const v1::PostRequest>& request,
           int tries_left, PeerClient::IfDown if_down);

  const Identity self_;
  PeerClient& client_;
  const absl::Duration limit_;
  const std::function<bool(Identity)> is_gone_;

  std::mutex mutex_;
  std::condition_variable settled_;
  uint64_t next_number_ = 0;
  std::map<uint64_t, Identity> addressees_;  // Of the letters on their way.
  std::map<Identity, Sender> senders_;
};

}  // namespace ringmend
