// Lets processes that know only one address learn each other's. Member 0 runs a server at that
// address until every member has the list, and has no special role afterwards.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/config/settings.h"

namespace ringmend {

struct RendezvousOptions {
  std::string address;  // HOST:PORT, on the host of member 0.
  std::string noun;     // What a member is called in messages: "rank" or "node".
  int index = 0;
  int count = 1;
  bool many_hosts = false;  // If so, a host name that resolves to loopback is an error.
  std::string own_host;     // If empty, the source address of the route to `address`.
  std::vector<int> own_ports;
};

// For each member, the HOST:PORT of each of its ports. Every member has at least one.
using AddressTable = std::vector<std::vector<std::string>>;

// `texts` supply the token, TLS and `join-timeout`, which apply as they do between workers. It
// returns early on InterruptRequested. It starts gRPC's threads unless there is only one member.
absl::StatusOr<AddressTable> Rendezvous(const RendezvousOptions& options,
                                        const SettingTexts& texts);

}  // namespace ringmend
