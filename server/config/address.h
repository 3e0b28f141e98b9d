// Parses HOST:PORT addresses, and resolves host names.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/base/socket.h"

namespace ringmend {

struct Address {
  std::string host;  // A name or a numeric address, without brackets.
  int port = 0;

  // HOST:PORT, with an IPv6 address in brackets.
  std::string ToString() const;
};

// Succeeds for every address in a validated Settings.
absl::StatusOr<Address> ParseAddress(absl::string_view text);

// Also accepts a host alone, for which the port is zero.
absl::StatusOr<Address> ParseHostOrAddress(absl::string_view text);

bool IsNumeric(const std::string& host);
bool IsWildcard(absl::string_view host);
// The wildcard address of IPv6 if `host` is an IPv6 address, and otherwise that of IPv4.
std::string WildcardFor(absl::string_view host);

// The distinct numeric addresses of `host`, of which there is at least one. It blocks for as long
// as the resolver does.
absl::StatusOr<std::vector<std::string>> Resolve(const std::string& host);

}  // namespace ringmend
