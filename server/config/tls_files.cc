#include "server/config/tls_files.h"

#include <filesystem>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "collectives/base/errors.h"
#include "collectives/base/resources.h"
#include "server/config/file.h"
#include "server/config/settings.h"

namespace ringmend {
namespace {

constexpr size_t kLongestPem = size_t{1} << 20;
constexpr absl::Duration kReloadInterval = absl::Seconds(1);

// A pipe, such as a shell's <(...), can be read only once.
absl::StatusOr<std::string> ReadAgain(const PemFile& file, PemFile::Kind kind) {
  std::error_code error;
  if (file.empty() || std::filesystem::is_other(file.path, error)) return file.text;
  RINGMEND_ASSIGN(PemFile renewed, PemFile::Read(file.path, kind));
  return std::move(renewed.text);
}

}  // namespace

absl::StatusOr<PemFile> PemFile::Read(absl::string_view path, Kind kind) {
  RINGMEND_ASSIGN(std::string text, ReadFileStart(path, kLongestPem));
  if (text.size() == kLongestPem) return Invalid(Quoted(path), " is a mebibyte or more");
  const bool is_key = kind == Kind::kKey;
  if (!absl::StrContains(text, is_key ? "PRIVATE KEY-----" : "CERTIFICATE-----")) {
    return Invalid(Quoted(path), " holds no ", is_key ? "private key" : "certificate", " in PEM");
  }
  if (is_key && absl::StrContains(text, "ENCRYPTED")) {
    return Invalid(Quoted(path), " has a passphrase; remove it with `openssl pkey`");
  }
  std::error_code error;
  std::string absolute = std::filesystem::absolute(std::string(path), error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find the working directory");
  return PemFile{std::move(absolute), std::move(text)};
}

absl::StatusOr<std::shared_ptr<TlsFiles>> TlsFiles::Load(PemFile cert, PemFile key, PemFile ca,
                                                         int rank) {
  std::shared_ptr<TlsFiles> files(new TlsFiles());
  const MutexLock lock(files->mutex_);
  RINGMEND_ASSIGN(files->current_, TlsContext::Create({cert.text, key.text, ca.text}));
  files->cert_ = std::move(cert);
  files->key_ = std::move(key);
  files->ca_ = std::move(ca);
  files->rank_ = rank;
  return files;
}

std::shared_ptr<const TlsContext> TlsFiles::Current() {
  const MutexLock lock(mutex_);
  if (!watching_) StartWatching();
  return current_;
}

void TlsFiles::RequireHostOfRenewals(std::string host) {
  const MutexLock lock(mutex_);
  host_ = std::move(host);
}

// A read cannot be cancelled, so nothing waits for the thread. It ends once this object is gone.
void TlsFiles::StartWatching() {
  const absl::Status started = CatchExhaustion([this] {
    std::thread([weak = weak_from_this()] {
      pthread_setname_np(pthread_self(), "ringmend-tls");
      while (!weak.expired()) {
        absl::SleepFor(kReloadInterval);
        if (const std::shared_ptr<TlsFiles> files = weak.lock()) files->ReloadAndReport();
      }
    }).detach();
    return absl::OkStatus();
  });
  watching_ = started.ok();  // Otherwise the next connection tries again.
  if (!watching_) Log(rank_, absl::StrCat("the TLS files are not watched: ", started.message()));
}

absl::Status TlsFiles::Reload() {
  TlsPem pem;
  RINGMEND_ASSIGN(pem.cert, ReadAgain(cert_, PemFile::Kind::kCertificates));
  RINGMEND_ASSIGN(pem.key, ReadAgain(key_, PemFile::Kind::kKey));
  RINGMEND_ASSIGN(pem.ca, ReadAgain(ca_, PemFile::Kind::kCertificates));
  const std::shared_ptr<const TlsContext> current = Current();
  // A chain or a bundle of authorities that is only half written may well parse.
  const bool is_stable = pem == std::exchange(last_read_, pem);
  if (!is_stable || pem == current->pem()) return absl::OkStatus();
  RINGMEND_ASSIGN(std::shared_ptr<const TlsContext> renewed, TlsContext::Create(std::move(pem)));
  const std::string host = [this] {
    const MutexLock lock(mutex_);
    return host_;
  }();
  if (current->pem().has_identity() && current->VerifyOwnCertificate(host).ok()) {
    RINGMEND_TRY(renewed->VerifyOwnCertificate(host).status());
  }
  {
    const MutexLock lock(mutex_);
    current_.swap(renewed);
  }
  Log(rank_, "the TLS files have changed, and new connections use them");
  return absl::OkStatus();
}

// A problem is logged once, when it is seen for the second time in a row. The first time, the files
// may only have been read between two steps of a renewal.
void TlsFiles::ReloadAndReport() {
  const absl::Status problem = CatchExhaustion([this] { return Reload(); });
  if (problem != std::exchange(last_problem_, problem)) {
    problem_is_logged_ = false;
  } else if (!problem.ok() && !std::exchange(problem_is_logged_, true)) {
    Log(rank_, absl::StrCat("keeping the earlier TLS files: ", problem.message()));
  }
}

}  // namespace ringmend
