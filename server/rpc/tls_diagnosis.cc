#include "server/rpc/tls_diagnosis.h"

#include <memory>

#include "collectives/base/errors.h"
#include "collectives/tcp/tcp.h"
#include "server/config/address.h"
#include "server/rpc/access.h"

namespace ringmend {
namespace {

constexpr absl::Duration kLongestDiagnosis = absl::Seconds(1);

// Returns the cause, or an empty string if it finds none.
std::string FindTlsProblem(const Settings& settings, const Address& address) {
  const std::shared_ptr<const TlsContext> context =
      settings.tls ? settings.tls->Current() : TlsContext::Create({}).value_or(nullptr);
  if (!context) return "";
  const absl::Status handshake =
      TryTlsHandshake({address.host, address.port, context}, kLongestDiagnosis);
  if (!settings.tls) {
    // Nothing is trusted, so any certificate is refused.
    return absl::IsUnauthenticated(handshake) ? "it uses TLS, and no tls setting is given here"
                                              : "";
  }
  if (absl::IsUnauthenticated(handshake) || absl::IsUnimplemented(handshake)) {
    return std::string(handshake.message());
  }
  // A gRPC server that refuses a client's certificate closes the connection without an alert.
  if (!handshake.ok() || !context->pem().has_identity()) return "";
  return std::string(context->VerifyOwnCertificate("").status().message());
}

}  // namespace

std::string Diagnose(const Settings& settings, const std::string& address,
                     const grpc::Status& status) {
  const absl::StatusOr<Address> parsed = ParseAddress(address);
  const std::string cause =
      parsed.ok() && MayBeTlsFailure(status) ? FindTlsProblem(settings, *parsed) : "";
  return cause.empty() ? Explain(status) : cause;
}

}  // namespace ringmend
