#include "server/rpc/access.h"

#include <grpc/grpc.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "collectives/base/errors.h"
#include "collectives/base/socket.h"
#include "server/config/address.h"

namespace ringmend {
namespace {

constexpr const char* kTokenKey = "authorization";
constexpr absl::string_view kTokenPrefix = "Bearer ";
constexpr size_t kLongestExplanation = 400;

// gRPC tears itself down with its last object, which takes long and may wait for a frozen peer.
void KeepGrpcRunning() { [[maybe_unused]] static const bool kStarted = (grpc_init(), true); }

// Without an authority, a worker trusts the certificates in its own chain.
std::shared_ptr<grpc::ChannelCredentials> CallerCredentials(const Settings& settings) {
  const std::string& trusted = settings.tls_ca.empty() ? settings.tls_cert : settings.tls_ca;
  if (trusted.empty()) return grpc::InsecureChannelCredentials();
  return grpc::SslCredentials(
      {trusted, settings.tls_key, settings.tls_key.empty() ? "" : settings.tls_cert});
}

std::shared_ptr<grpc::ServerCredentials> ServerCredentials(const Settings& settings) {
  if (settings.tls_cert.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      settings.tls_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                              : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = settings.tls_ca;
  options.pem_key_cert_pairs = {{settings.tls_key, settings.tls_cert}};
  return grpc::SslServerCredentials(options);
}

// gRPC does not say why it cannot bind, so the address is tried here first. Returns an errno.
int TryBinding(const Address& numeric) {
  const absl::StatusOr<AddressList> addresses = GetAddressList(numeric.host, numeric.port);
  if (!addresses.ok()) return EADDRNOTAVAIL;
  const AddressList& found = *addresses;
  const Fd trial(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  const bool bound = trial &&
                     setsockopt(trial.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
                     bind(trial.get(), found->ai_addr, found->ai_addrlen) == 0;
  return bound ? 0 : errno;
}

absl::Status CannotListen(const std::string& address, int error) {
  absl::string_view advice;
  if (error == EADDRINUSE) advice = "; is another worker running on this port?";
  if (error == EADDRNOTAVAIL) {
    advice = "; it is not an address of this host, so check rank and peers, or set listen";
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "cannot listen on ", address, ": ", std::generic_category().message(error), advice));
}

}  // namespace

std::shared_ptr<grpc::Channel> MakeChannel(const Settings& settings, const std::string& address,
                                           Traffic traffic) {
  KeepGrpcRunning();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // The pings by which gRPC sizes its window would double the work of a probe.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, traffic == Traffic::kTensors ? 1 : 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // Without a scheme, a host named "unix" would be taken for one.
  const std::string target = "dns:///" + absl::StrReplaceAll(address, {{"%", "%25"}});
  return grpc::CreateCustomChannel(target, CallerCredentials(settings), arguments);
}

absl::Status Listen(const Settings& settings, const std::string& address,
                    grpc::ServerBuilder& builder) {
  KeepGrpcRunning();
  RINGMEND_ASSIGN(const Address parsed, ParseAddress(address));
  RINGMEND_ASSIGN(const std::vector<std::string> hosts, Resolve(parsed.host));
  if (settings.token.empty() && settings.tls_ca.empty() && !settings.insecure &&
      !std::all_of(hosts.begin(), hosts.end(), IsLoopback)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "anyone who reaches ", address, " could join this job: give every worker the same token ",
        "with RINGMEND_TOKEN or token-file, use mutual TLS, or set insecure"));
  }

  // A name may also stand for addresses that this host lacks, such as ::1 without IPv6.
  std::vector<std::string> usable;
  for (const std::string& host : hosts) {
    const Address numeric{host, parsed.port};
    const int error = TryBinding(numeric);
    if (error == EADDRNOTAVAIL || error == EAFNOSUPPORT) continue;
    if (error != 0) return CannotListen(address, error);
    usable.push_back(numeric.ToString());
  }
  if (usable.empty()) return CannotListen(address, EADDRNOTAVAIL);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  for (const std::string& numeric : usable) {
    builder.AddListeningPort(numeric, ServerCredentials(settings));
  }
  return absl::OkStatus();
}

gpr_timespec DeadlineIn(absl::Duration delay) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(absl::ToInt64Nanoseconds(delay), GPR_TIMESPAN));
}

void Sign(const Settings& settings, grpc::ClientContext& context) {
  if (settings.token.empty()) return;
  context.AddMetadata(kTokenKey, absl::StrCat(kTokenPrefix, settings.token));
}

grpc::Status Authorize(const Settings& settings, const grpc::ServerContextBase& context) {
  if (settings.token.empty()) return grpc::Status::OK;
  const auto found = context.client_metadata().find(kTokenKey);
  if (found == context.client_metadata().end()) {
    return {grpc::UNAUTHENTICATED, "the job's token is missing"};
  }
  const absl::string_view given(found->second.data(), found->second.size());
  if (absl::StartsWithIgnoreCase(given, kTokenPrefix) &&
      SecretsEqual<absl::string_view>(given.substr(kTokenPrefix.size()), settings.token)) {
    return grpc::Status::OK;
  }
  return {grpc::UNAUTHENTICATED, "the token is not this job's"};
}

// gRPC passes the errno on only as text.
bool WasRefused(const grpc::Status& status) {
  return status.error_code() == grpc::UNAVAILABLE &&
         absl::StrContains(status.error_message(), std::generic_category().message(ECONNREFUSED));
}

std::string Explain(const grpc::Status& status) {
  if (WasRefused(status)) return "connection refused";
  if (status.error_code() == grpc::DEADLINE_EXCEEDED) return "no answer";
  if (status.error_code() == grpc::UNIMPLEMENTED) return "another kind of gRPC server is there";
  const std::string text = status.error_message().substr(0, kLongestExplanation);
  // A refused handshake looks like this from one side or the other.
  const bool may_be_tls =
      absl::StartsWith(text, "failed to connect") &&
      (absl::StrContains(absl::AsciiStrToLower(text), "handshake") ||
       absl::StrContains(text, "Socket closed") || absl::StrContains(text, "peer certificate"));
  return may_be_tls
             ? text +
                   "; do both sides' tls settings match, and does the certificate name this host?"
             : text;
}

}  // namespace ringmend
