// One version of a worker's certificate, key and trusted authorities, in the form that OpenSSL
// uses.
#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace ringmend {

// The contents of the settings tls-cert, tls-key and tls-ca. Each may be empty.
struct TlsPem {
  std::string cert;
  std::string key;
  std::string ca;

  // A tool that only calls workers may have no certificate of its own to show.
  bool has_identity() const { return !cert.empty() && !key.empty(); }
  // Without an authority, a worker trusts the certificates in its own chain.
  const std::string& trusted() const { return ca.empty() ? cert : ca; }

  bool operator==(const TlsPem&) const = default;
};

// Immutable, and so thread-safe. A server asks its clients for a certificate if there is a `ca`.
class TlsContext {
 public:
  // INVALID_ARGUMENT names the setting that OpenSSL cannot use.
  static absl::StatusOr<std::shared_ptr<const TlsContext>> Create(TlsPem pem);
  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;
  ~TlsContext();

  const TlsPem& pem() const { return pem_; }
  SSL_CTX* get() const { return context_; }

  // Checks this context's own certificate as a peer with the same files would. Unless `host` is
  // empty, it must also suit a worker on that host. Returns when the first certificate of its chain
  // expires.
  absl::StatusOr<absl::Time> VerifyOwnCertificate(const std::string& host) const;

 private:
  explicit TlsContext(TlsPem pem) : pem_(std::move(pem)) {}

  const TlsPem pem_;
  SSL_CTX* context_ = nullptr;
};

// Makes verification fail unless the certificate names `host`, a DNS name or a numeric address.
bool RequireHost(X509_VERIFY_PARAM* parameters, std::string host);

// Completes "its certificate ..." for one of OpenSSL's X509_V_ERR codes.
std::string DescribeVerifyError(int error, const std::string& host);

// The reason for the first error in this thread's OpenSSL error queue, which it empties.
std::string TakeOpenSslError();

}  // namespace ringmend
