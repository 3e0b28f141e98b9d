// Sends the same bytes to several peers on one host with one copy.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "collectives/host/exchange.h"

namespace ringmend {

// Writing to each link would copy the bytes once for each peer. This copies them to a buffer in
// shared memory, and lends that to all (see Link::Lend). Every call must have the same peers.
class Multicast {
 public:
  // RunExchanges, with `bytes` as what every exchange sends.
  absl::Status Run(Bytes bytes, std::span<PeerExchange> exchanges, ProgressEngine& engine);

 private:
  absl::Status SendThroughBuffer(Bytes bytes, std::span<PeerExchange> exchanges,
                                 ProgressEngine& engine);

  std::shared_ptr<void> buffer_;  // Allocated on first use.
};

}  // namespace ringmend
