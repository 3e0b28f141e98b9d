// The Link over a TCP connection that has been admitted.
#pragma once

#include <memory>

#include "collectives/link.h"
#include "collectives/tcp/connection.h"

namespace ringmend {

// Sets the socket options that a link wants, also for its handshake.
void TuneLinkSocket(int socket);

// Without TLS, large reads go directly into the caller's memory.
std::unique_ptr<Link> NewTcpLink(TcpConnection connection);

}  // namespace ringmend
