// gRPC's credentials for a job's TLS settings. Without TLS, they are its insecure ones.
#pragma once

#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "server/config/settings.h"

namespace ringmend {

// A channel keeps the TLS files that are current when it is made.
std::shared_ptr<grpc::ChannelCredentials> CallerCredentials(const Settings& settings);

// Each connection that the server accepts gets the TLS files that are current then.
std::shared_ptr<grpc::ServerCredentials> ServerCredentials(const Settings& settings);

}  // namespace ringmend
