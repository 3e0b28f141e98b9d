// The link between hosts: a plain socket, read straight into place.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/acceptor.h"
#include "collectives/base/waiter.h"
#include "collectives/link.h"

namespace ringmend {

struct TcpListener {
  std::unique_ptr<Acceptor> acceptor;
  int port = 0;
};

// On a free port of the first address of `host` that can be bound.
absl::StatusOr<TcpListener> ListenTcp(const std::string& host, const Secret& secret,
                                      const LinkSink& sink);

// Waits in `waiter` until the peer has answered the hello. Each address of `host` gets `patience`
// to accept the connection; NOT_FOUND means that none led to that peer. Any other error is the
// waiter's.
absl::StatusOr<std::unique_ptr<Link>> DialTcp(const std::string& host, int port,
                                              const LinkHello& hello, absl::Duration patience,
                                              Waiter& waiter);

}  // namespace ringmend
