// The files of tls-cert, tls-key and tls-ca, which may be renewed while a job runs.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "collectives/base/mutex.h"
#include "collectives/tls/context.h"

namespace ringmend {

struct PemFile {
  enum class Kind : uint8_t { kCertificates, kKey };

  // Fails, naming the path, unless the file looks like one of that kind.
  static absl::StatusOr<PemFile> Read(absl::string_view path, Kind kind);

  bool empty() const { return path.empty(); }

  std::string path;  // Absolute, since the program may change its working directory.
  std::string text;  // What it held when it was read.
};

// Thread-safe. From the first call of Current on, a thread reads the files again every second, so
// that a file system that hangs blocks no connection. Files that are missing, still change or
// do not fit together, as in the middle of a renewal, leave the last good ones in use.
class TlsFiles : public std::enable_shared_from_this<TlsFiles> {
 public:
  // The log uses `rank`.
  static absl::StatusOr<std::shared_ptr<TlsFiles>> Load(PemFile cert, PemFile key, PemFile ca,
                                                        int rank);

  // What a new connection should use. It is a different object after each renewal.
  std::shared_ptr<const TlsContext> Current();

  // From now on, a certificate that names `host` is not replaced by one that does not.
  void RequireHostOfRenewals(std::string host);

 private:
  TlsFiles() = default;

  void StartWatching() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Reload();
  void ReloadAndReport();

  PemFile cert_;
  PemFile key_;
  PemFile ca_;
  int rank_ = -1;
  // Only the thread uses these.
  TlsPem last_read_;
  absl::Status last_problem_;
  bool problem_is_logged_ = false;

  Mutex mutex_;
  std::shared_ptr<const TlsContext> current_ ABSL_GUARDED_BY(mutex_);
  std::string host_ ABSL_GUARDED_BY(mutex_);
  bool watching_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ringmend
