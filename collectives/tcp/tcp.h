// The link between hosts: a TCP socket. Large reads go directly into the caller's memory.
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

// Listens on a free port of the first address of `host` that can be bound.
absl::StatusOr<TcpListener> ListenTcp(const std::string& host, const Secret& secret,
                                      const LinkSink& sink);

// Waits in `waiter` until the peer has answered the hello. Each address of `host` gets
// `connect_timeout` to accept the connection. NOT_FOUND means that no address led to that peer, and
// any other error comes from the waiter.
absl::StatusOr<std::unique_ptr<Link>> DialTcp(const std::string& host, int port,
                                              const LinkHello& hello,
                                              absl::Duration connect_timeout, Waiter& waiter);

}  // namespace ringmend
