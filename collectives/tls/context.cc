#include "collectives/tls/context.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <ctime>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/tls/exit.h"

namespace ringmend {
namespace {

// The fastest comes first.
constexpr char kCipherSuites[] =
    "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256";

template <typename T, auto kFree>
using Owned = std::unique_ptr<T, std::integral_constant<decltype(kFree), kFree>>;
using Certificate = Owned<X509, X509_free>;

Owned<BIO, BIO_free> OpenText(const std::string& text) {
  return Owned<BIO, BIO_free>(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

// Without this, OpenSSL would ask on the terminal.
int NoPassphrase(char* /*out*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

absl::Status Unusable(absl::string_view setting) {
  return absl::InvalidArgumentError(
      absl::StrCat(setting, ": OpenSSL cannot use it: ", TakeOpenSslError()));
}

absl::StatusOr<std::vector<Certificate>> ParseCertificates(const std::string& text,
                                                           absl::string_view setting) {
  const auto file = OpenText(text);
  if (!file) return Unusable(setting);
  std::vector<Certificate> certificates;
  while (Certificate next{PEM_read_bio_X509_AUX(file.get(), nullptr, NoPassphrase, nullptr)}) {
    certificates.push_back(std::move(next));
  }
  const bool is_at_end = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  if (!is_at_end || certificates.empty()) return Unusable(setting);
  ERR_clear_error();
  return certificates;
}

absl::Status UseIdentity(SSL_CTX* context, const TlsPem& pem) {
  RINGMEND_ASSIGN(const std::vector<Certificate> chain, ParseCertificates(pem.cert, "tls-cert"));
  if (SSL_CTX_use_certificate(context, chain.front().get()) != 1) return Unusable("tls-cert");
  for (size_t i = 1; i < chain.size(); ++i) {
    if (SSL_CTX_add1_chain_cert(context, chain[i].get()) != 1) return Unusable("tls-cert");
  }
  const auto file = OpenText(pem.key);
  const Owned<EVP_PKEY, EVP_PKEY_free> key(
      file ? PEM_read_bio_PrivateKey(file.get(), nullptr, NoPassphrase, nullptr) : nullptr);
  if (!key) return Unusable("tls-key");
  if (X509_check_private_key(chain.front().get(), key.get()) != 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("tls-key: ", TakeOpenSslError(), "; is tls-key the key of tls-cert?"));
  }
  return SSL_CTX_use_PrivateKey(context, key.get()) == 1 ? absl::OkStatus() : Unusable("tls-key");
}

absl::Status Trust(SSL_CTX* context, const TlsPem& pem) {
  const char* setting = pem.ca.empty() ? "tls-cert" : "tls-ca";
  RINGMEND_ASSIGN(const auto certificates, ParseCertificates(pem.trusted(), setting));
  for (const Certificate& certificate : certificates) {
    if (X509_STORE_add_cert(SSL_CTX_get_cert_store(context), certificate.get()) != 1) {
      return Unusable(setting);
    }
  }
  // As in gRPC, a trusted certificate need not be a self-signed root.
  X509_STORE_set_flags(SSL_CTX_get_cert_store(context), X509_V_FLAG_PARTIAL_CHAIN);
  return absl::OkStatus();
}

// Drops the check of a numeric address if the certificate has that address as a DNS name.
void AcceptAddressAsName(X509_STORE_CTX* verification) {
  X509_VERIFY_PARAM* parameters = X509_STORE_CTX_get0_param(verification);
  ERR_set_mark();  // It is an error to ask for the address if a name is wanted.
  char* address = X509_VERIFY_PARAM_get1_ip_asc(parameters);
  ERR_pop_to_mark();
  const unsigned flags = X509_CHECK_FLAG_NO_WILDCARDS | X509_CHECK_FLAG_NEVER_CHECK_SUBJECT;
  if (address != nullptr &&
      X509_check_host(X509_STORE_CTX_get0_cert(verification), address, 0, flags, nullptr) == 1) {
    X509_VERIFY_PARAM_set1_ip(parameters, nullptr, 0);
  }
  OPENSSL_free(address);
}

// Matches names by gRPC's rules: a wildcard is a whole label, the common name counts only in a
// certificate that has no alternative names, and an address may be listed as a DNS name.
int VerifyChain(X509_STORE_CTX* verification, void* /*data*/) {
  AcceptAddressAsName(verification);
  const bool has_alternative_names =
      X509_get_ext_by_NID(X509_STORE_CTX_get0_cert(verification), NID_subject_alt_name, -1) >= 0;
  X509_VERIFY_PARAM_set_hostflags(
      X509_STORE_CTX_get0_param(verification),
      X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS |
          (has_alternative_names ? X509_CHECK_FLAG_NEVER_CHECK_SUBJECT : 0));
  return X509_verify_cert(verification) == 1 ? 1 : 0;
}

absl::Time ExpiryOf(const X509* certificate) {
  std::tm time{};
  ASN1_TIME_to_tm(X509_get0_notAfter(certificate), &time);
  return absl::FromTM(time, absl::UTCTimeZone());
}

}  // namespace

absl::StatusOr<std::shared_ptr<const TlsContext>> TlsContext::Create(TlsPem pem) {
  PreventOpenSslCleanupAtExit();
  ERR_clear_error();
  std::shared_ptr<TlsContext> result(new TlsContext(std::move(pem)));
  SSL_CTX* context = result->context_ = SSL_CTX_new(TLS_method());
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, kCipherSuites) != 1) {
    return absl::InternalError("OpenSSL cannot set up TLS 1.3: " + TakeOpenSslError());
  }
  // No session is resumed, so every connection checks the certificates that are current.
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_cert_verify_callback(context, VerifyChain, nullptr);
  if (!result->pem_.ca.empty()) {
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  }
  if (result->pem_.has_identity()) RINGMEND_TRY(UseIdentity(context, result->pem_));
  if (!result->pem_.trusted().empty()) RINGMEND_TRY(Trust(context, result->pem_));
  return result;
}

TlsContext::~TlsContext() { SSL_CTX_free(context_); }

absl::StatusOr<absl::Time> TlsContext::VerifyOwnCertificate(const std::string& host) const {
  STACK_OF(X509)* intermediates = nullptr;
  SSL_CTX_get0_chain_certs(context_, &intermediates);
  const Owned<X509_STORE_CTX, X509_STORE_CTX_free> owner(X509_STORE_CTX_new());
  X509_STORE_CTX* verification = owner.get();
  if (verification == nullptr ||
      X509_STORE_CTX_init(verification, SSL_CTX_get_cert_store(context_),
                          SSL_CTX_get0_certificate(context_), intermediates) != 1 ||
      (!host.empty() && !RequireHost(X509_STORE_CTX_get0_param(verification), host))) {
    return absl::InternalError("OpenSSL cannot check tls-cert: " + TakeOpenSslError());
  }
  if (VerifyChain(verification, nullptr) != 1) {
    ERR_clear_error();
    return absl::UnauthenticatedError(
        "the certificate in tls-cert " +
        DescribeVerifyError(X509_STORE_CTX_get_error(verification), host));
  }
  X509* own = SSL_CTX_get0_certificate(context_);
  if (!host.empty() &&
      (X509_check_purpose(own, X509_PURPOSE_SSL_SERVER, 0) != 1 ||
       (!pem_.ca.empty() && X509_check_purpose(own, X509_PURPOSE_SSL_CLIENT, 0) != 1))) {
    return absl::UnauthenticatedError(
        "the key usage of the certificate in tls-cert is too narrow: a worker needs serverAuth, "
        "and with tls-ca also clientAuth");
  }
  const STACK_OF(X509)* chain = X509_STORE_CTX_get0_chain(verification);
  absl::Time expiry = absl::InfiniteFuture();
  for (int i = 0; i < sk_X509_num(chain); ++i) {
    expiry = std::min(expiry, ExpiryOf(sk_X509_value(chain, i)));
  }
  return expiry;
}

bool RequireHost(X509_VERIFY_PARAM* parameters, std::string host) {
  // A certificate has neither the zone of an IPv6 address nor the dot that ends an absolute name.
  host = host.substr(0, host.find('%'));
  if (host.ends_with('.')) host.pop_back();
  return !host.empty() && (X509_VERIFY_PARAM_set1_ip_asc(parameters, host.c_str()) == 1 ||
                           X509_VERIFY_PARAM_set1_host(parameters, host.data(), host.size()) == 1);
}

std::string DescribeVerifyError(int error, const std::string& host) {
  const char* reason = X509_verify_cert_error_string(error);
  switch (error) {
    case X509_V_ERR_HOSTNAME_MISMATCH:
    case X509_V_ERR_IP_ADDRESS_MISMATCH:
      return "does not name " + host;
    case X509_V_ERR_CERT_HAS_EXPIRED:
      return "has expired, or that of its authority has";
    case X509_V_ERR_CERT_NOT_YET_VALID:
      return "is not valid yet, by this host's clock";
    case X509_V_ERR_CERT_SIGNATURE_FAILURE:
    case X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT:
    case X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN:
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT:
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY:
    case X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE:
      return absl::StrCat("is not from a trusted authority (", reason, ")");
    default:
      return absl::StrCat("is not valid: ", reason);
  }
}

std::string TakeOpenSslError() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "no reason was given";
}

}  // namespace ringmend
