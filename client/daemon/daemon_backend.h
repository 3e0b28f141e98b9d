// The backend for a daemon on this host. See proto/ringmend/v1/local.proto.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/backend.h"

namespace ringmend {

// Waits up to `patience` for a daemon to answer at `socket`, a path or "@NAME", and then for as
// long as that daemon waits for its job. `settings` must agree with the daemon's.
absl::StatusOr<std::unique_ptr<Backend>> ConnectDaemon(
    const std::string& socket, const std::map<std::string, std::string>& settings,
    absl::Duration patience);

}  // namespace ringmend
