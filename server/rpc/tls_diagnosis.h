// gRPC says that a TLS handshake has failed, but not why. A handshake of our own with the same port
// finds the cause.
#pragma once

#include <grpcpp/support/status.h>

#include <string>

#include "server/config/settings.h"

namespace ringmend {

// Like Explain, for a call to `address`, and with the cause if the two sides' TLS settings do not
// fit. To find that, it may block while the resolver does, and then for about a second.
std::string Diagnose(const Settings& settings, const std::string& address,
                     const grpc::Status& status);

}  // namespace ringmend
