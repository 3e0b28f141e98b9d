// The link between workers on one host: a ring of slots in shared memory for each direction, and a
// Unix socket that carries file descriptors and wake-ups, and closes when the peer dies.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "collectives/acceptor.h"
#include "collectives/link.h"

namespace ringmend {

// Equal for processes that can reach one another's abstract sockets.
std::string HostId();

// `name` is an abstract socket address, "@NAME".
absl::StatusOr<std::unique_ptr<Acceptor>> ListenShm(const std::string& name, const Secret& secret,
                                                    LinkSink sink);
// Returns without waiting for the peer to accept.
absl::StatusOr<std::unique_ptr<Link>> DialShm(const std::string& name, const LinkHello& hello);

}  // namespace ringmend
