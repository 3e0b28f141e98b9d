// Chooses a network interface by the variables that Gloo and NCCL use.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ringmend {

// Returns the numeric address at which other hosts should reach this one. That is `usual`, unless
// GLOO_SOCKET_IFNAME, or else NCCL_SOCKET_IFNAME, is set and excludes the interface of `usual`.
// `many_hosts` makes it an error if they allow only loopback.
absl::StatusOr<std::string> ChooseOwnHost(const std::string& usual, bool many_hosts);

// Returns the numeric addresses of this host that are not loopback. That of the default route comes
// first.
absl::StatusOr<std::vector<std::string>> ExternalAddresses();

// Returns the local address that packets to `numeric_host` would come from, or an empty string if
// there is no route. No packet is sent.
std::string SourceAddressFor(const std::string& numeric_host);

}  // namespace ringmend
