// Certificates that a test makes. Unlike `openssl req`, this can make them expire within seconds.
#pragma once

#include <string>

#include "absl/time/time.h"
#include "collectives/tls/context.h"

namespace ringmend::test {

struct CertificateOptions {
  std::string common_name = "worker";
  // In OpenSSL's syntax, or empty for none. By default, loopback and the hosts of a Network.
  std::string alternative_names = "IP:127.0.0.1,IP:::1,IP:10.77.0.1,IP:10.77.0.2,IP:10.77.0.3";
  absl::Duration lifetime = absl::Hours(24 * 90);  // From now on. If negative, it has expired.
};

// It may serve as an authority. The result has no `ca`.
TlsPem SelfSigned(const CertificateOptions& options = {});
// The result's `ca` is the certificate of `authority`.
TlsPem IssuedBy(const TlsPem& authority, const CertificateOptions& options = {});

inline TlsPem NewAuthority(const std::string& name = "authority") {
  return SelfSigned({.common_name = name, .alternative_names = ""});
}

// The same for every call in a process, for mutual TLS.
const TlsPem& UsualCertificate();

}  // namespace ringmend::test
