// The backend for a daemon on this host. See proto/ringmend/v1/local.proto.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/backend.h"

namespace ringmend {

// Waits up to `timeout` for a daemon to answer at `path`, a file or "@NAME", and then until that
// daemon has joined its job or given up. `settings` must agree with the daemon's.
absl::StatusOr<std::unique_ptr<Backend>> ConnectDaemon(
    const std::string& path, const std::map<std::string, std::string>& settings,
    absl::Duration timeout);

}  // namespace ringmend
