// Sending to and receiving from several peers at once.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "collectives/host/progress_engine.h"

namespace ringmend {

// The bytes to send to and receive from one peer. Either direction may be empty.
struct PeerExchange {
  Peer peer;
  Bytes send;
  MutableBytes receive;
  bool past_cache = false;  // See Link::ReadPastCache.
  size_t sent = 0;
  size_t received = 0;
};

// One step for ProgressEngine::Run. Returns whether all exchanges are complete.
inline bool AdvanceExchanges(std::span<PeerExchange> exchanges, ProgressEngine& engine) {
  bool done = true;
  for (PeerExchange& exchange : exchanges) {
    done &= engine.Lend(exchange.peer, exchange.send, exchange.sent);
    done &= engine.Read(exchange.peer, exchange.receive, exchange.received, exchange.past_cache);
  }
  return done;
}

// Links may still refer to lent memory (see Link::Lend) when this returns.
inline absl::Status RunExchanges(std::span<PeerExchange> exchanges, ProgressEngine& engine) {
  return engine.Run([&] { return AdvanceExchanges(exchanges, engine); });
}

}  // namespace ringmend
