#include "tests/support/certificates.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <atomic>
#include <memory>

#include "gtest/gtest.h"

namespace ringmend::test {
namespace {

using BioPtr = std::unique_ptr<BIO, decltype(&BIO_free)>;
using KeyPtr = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;
using X509Ptr = std::unique_ptr<X509, decltype(&X509_free)>;

BioPtr BioOf(const std::string& text) { return {BIO_new_mem_buf(text.c_str(), -1), BIO_free}; }

std::string TextOf(const BioPtr& file) {
  char* data = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(file.get(), &data));
  return {data, size};
}

void AddExtension(X509* certificate, int type, const std::string& value) {
  X509_EXTENSION* extension = X509V3_EXT_conf_nid(nullptr, nullptr, type, value.c_str());
  EXPECT_EQ(X509_add_ext(certificate, extension, -1), 1) << value;
  X509_EXTENSION_free(extension);
}

// Signs with the certificate's own key if `issuer` is null.
TlsPem Issue(const CertificateOptions& options, X509* issuer, EVP_PKEY* issuer_key) {
  static std::atomic<int> serial = 0;
  const KeyPtr key(EVP_EC_gen("P-256"), EVP_PKEY_free);
  const X509Ptr owner(X509_new(), X509_free);
  X509* certificate = owner.get();
  X509_set_version(certificate, X509_VERSION_3);
  ASN1_INTEGER_set(X509_get_serialNumber(certificate), ++serial);
  X509_gmtime_adj(X509_getm_notBefore(certificate), absl::ToInt64Seconds(-absl::Hours(24)));
  X509_gmtime_adj(X509_getm_notAfter(certificate), absl::ToInt64Seconds(options.lifetime));
  X509_set_pubkey(certificate, key.get());
  X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>(options.common_name.c_str()),
                             -1, -1, 0);
  X509_set_issuer_name(certificate, X509_get_subject_name(issuer ? issuer : certificate));
  AddExtension(certificate, NID_basic_constraints, issuer ? "CA:FALSE" : "critical,CA:TRUE");
  if (!options.alternative_names.empty()) {
    AddExtension(certificate, NID_subject_alt_name, options.alternative_names);
  }
  EXPECT_GT(X509_sign(certificate, issuer ? issuer_key : key.get(), EVP_sha256()), 0);

  const BioPtr cert_file(BIO_new(BIO_s_mem()), BIO_free);
  const BioPtr key_file(BIO_new(BIO_s_mem()), BIO_free);
  PEM_write_bio_X509(cert_file.get(), certificate);
  PEM_write_bio_PrivateKey(key_file.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  return {.cert = TextOf(cert_file), .key = TextOf(key_file)};
}

}  // namespace

TlsPem SelfSigned(const CertificateOptions& options) { return Issue(options, nullptr, nullptr); }

TlsPem IssuedBy(const TlsPem& authority, const CertificateOptions& options) {
  const X509Ptr issuer(PEM_read_bio_X509(BioOf(authority.cert).get(), nullptr, nullptr, nullptr),
                       X509_free);
  const KeyPtr key(PEM_read_bio_PrivateKey(BioOf(authority.key).get(), nullptr, nullptr, nullptr),
                   EVP_PKEY_free);
  TlsPem pem = Issue(options, issuer.get(), key.get());
  pem.ca = authority.cert;
  return pem;
}

const TlsPem& UsualCertificate() {
  static const TlsPem kPem = IssuedBy(NewAuthority());
  return kPem;
}

}  // namespace ringmend::test
