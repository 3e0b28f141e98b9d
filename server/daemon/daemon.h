// A Worker hosted in a process of its own.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/config/settings.h"

namespace ringmend {

// Joins the job and serves one trainer, on the Unix socket `socket` (a path, "@NAME" for one in the
// abstract namespace, or empty for none) or through the gRPC client service. Returns when that
// trainer has finished (OK) or is lost, when joining fails, or on SIGINT or SIGTERM. If the job
// failed, it returns the first cause, once its trainer has been told and has gone.
//
// It blocks those two signals, so call it before the process has other threads.
absl::Status RunDaemon(const Settings& settings, const std::string& socket);

}  // namespace ringmend
