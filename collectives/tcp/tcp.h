// The link between hosts: a TCP socket, which TLS may encrypt. This file opens and accepts them.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/acceptor.h"
#include "collectives/base/waiter.h"
#include "collectives/link.h"
#include "collectives/tls/context.h"

namespace ringmend {

struct TcpListener {
  std::unique_ptr<Acceptor> acceptor;
  int port = 0;
};

// Its functions run on the acceptor's thread.
struct TlsServer {
  // Gives the context of each new connection. If it is not set, the listener does not use TLS.
  std::function<std::shared_ptr<const TlsContext>()> context;
  // Is told the peer's numeric address and the cause when a handshake fails.
  std::function<void(const std::string& host, const absl::Status& cause)> on_refusal;
};

// Listens on a free port of the first address of `host` that can be bound.
absl::StatusOr<TcpListener> ListenTcp(const std::string& host, const Secret& secret,
                                      const LinkSink& sink, const TlsServer& tls = {});

struct TcpTarget {
  std::string host;
  int port = 0;
  std::shared_ptr<const TlsContext> tls;  // If set, the peer's certificate must name `host`.
};

// Waits in `waiter` until the peer has answered the hello, which under TLS is sent only to a peer
// with a valid certificate. Each address of the host gets `connect_timeout` to accept the
// connection. NOT_FOUND means that no address led to that peer, UNAUTHENTICATED that one end
// refused the other's certificate, and RESOURCE_EXHAUSTED that TLS lacks memory. Any other error
// comes from the waiter.
absl::StatusOr<std::unique_ptr<Link>> DialTcp(const TcpTarget& target, const LinkHello& hello,
                                              absl::Duration connect_timeout, Waiter& waiter);

// Makes a TLS handshake with any kind of server within `limit`, and sends nothing else. If the
// handshake itself fails, the error is a TlsSession::failure().
absl::Status TryTlsHandshake(const TcpTarget& target, absl::Duration limit);

}  // namespace ringmend
