// How every gRPC connection of a job is made, and who is let in.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "server/config/settings.h"

namespace ringmend {

enum class Traffic : uint8_t { kMessages, kTensors };

// A channel to HOST:PORT that shares its connection with no other, and uses no proxy.
std::shared_ptr<grpc::Channel> MakeChannel(const Settings& settings, const std::string& address,
                                           Traffic traffic = Traffic::kMessages);

// Makes `builder` listen on HOST:PORT and nowhere else. Fails if the port is taken, or if it would
// be open to strangers. NOT_FOUND means that the host's name does not resolve, and nothing was
// done.
absl::Status Listen(const Settings& settings, const std::string& address,
                    grpc::ServerBuilder& builder);

// A deadline on the monotonic clock, so that setting the date does not move it.
gpr_timespec DeadlineIn(absl::Duration delay);

// Adds the job's token to a call.
void Sign(const Settings& settings, grpc::ClientContext& context);
// UNAUTHENTICATED unless the call has the job's token, or the job has none.
grpc::Status Authorize(const Settings& settings, const grpc::ServerContextBase& context);

// Whether a call failed because nothing listens on its port.
bool WasRefused(const grpc::Status& status);
// Why a call failed, in a few words.
std::string Explain(const grpc::Status& status);

}  // namespace ringmend
