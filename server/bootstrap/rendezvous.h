// How processes that know only one address learn each other's. The first of them serves at that
// address until all have the list, and has no special part afterwards.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/config/settings.h"

namespace ringmend {

struct Meeting {
  std::string address;  // HOST:PORT, on the host of member 0.
  std::string noun;     // What a member is called in messages: "rank" or "node".
  int index = 0;
  int count = 1;
  bool many_hosts = false;  // Then a name that stands for loopback is a mistake.
  std::string own_host;     // If empty, this host's address on its way to `address`.
  std::vector<int> own_ports;
};

// For each member, HOST:PORT for each of its ports. None is empty.
using Roster = std::vector<std::vector<std::string>>;

// `texts` supply the token, TLS and `join-timeout`, which apply as they do between workers.
// It heeds InterruptRequested, and starts gRPC's threads unless there is only one member.
absl::StatusOr<Roster> Rendezvous(const Meeting& meeting, const SettingTexts& texts);

}  // namespace ringmend
