// A connected TCP socket, with or without TLS.
#pragma once

#include <memory>
#include <optional>

#include "collectives/base/socket.h"
#include "collectives/tls/session.h"

namespace ringmend {

struct TcpConnection {
  // Like SendSome and ReceiveSome.
  std::optional<size_t> Send(Bytes bytes) const {
    return tls ? tls->Send(bytes) : SendSome(socket.get(), bytes);
  }
  std::optional<size_t> Receive(MutableBytes out) const {
    return tls ? tls->Receive(out) : ReceiveSome(socket.get(), out);
  }

  Fd socket;
  std::unique_ptr<TlsSession> tls;  // Null if bytes travel in the clear.
};

}  // namespace ringmend
