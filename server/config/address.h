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

// The distinct numeric addresses of `host`, of which there is at least one. It blocks for as long
// as the resolver does.
absl::StatusOr<std::vector<std::string>> Resolve(const std::string& host);

}  // namespace ringmend
