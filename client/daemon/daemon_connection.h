// A trainer's connection to its daemon: a heartbeat thread, and a pool of sessions for requests.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/backend.h"
#include "client/daemon/session.h"

namespace ringmend {

// Thread-safe.
class DaemonConnection {
 public:
  // See ConnectDaemon. The job may still be forming when it returns.
  static absl::StatusOr<std::shared_ptr<DaemonConnection>> Connect(
      const std::string& path, const std::map<std::string, std::string>& settings,
      absl::Duration timeout);
  ~DaemonConnection() { Disconnect(); }

  int rank() const { return welcome_.rank(); }
  WorkerFacts worker() const { return {rank(), welcome_.max_workers(), welcome_.domain_size()}; }
  bool continues() const { return welcome_.continues(); }
  // Waits until the daemon has joined the job, and returns the job's members.
  absl::StatusOr<Outcome> WaitForJoin();

  // Runs `request` on an idle session and returns the daemon's answer. If the daemon does not
  // answer, this rank is out of the job.
  absl::StatusOr<Outcome> WithSession(absl::FunctionRef<absl::Status(Session&)> request);

  // Sends a request that is not answered, without blocking.
  void Post(const v1::local::Request& request);
  void Abort(const std::string& reason);
  // No request may be pending.
  void Disconnect();

 private:
  DaemonConnection(std::string path, std::unique_ptr<MessageSocket> socket,
                   v1::local::Welcome welcome);
  void RunHeartbeats();
  absl::StatusOr<Session*> AcquireSession();
  // Both fail all pending and later requests, and return the connection's first failure.
  absl::Status Fail(const absl::Status& cause);
  absl::Status OnDaemonLost(const absl::Status& error);

  const std::string path_;
  const std::unique_ptr<MessageSocket> socket_;
  const v1::local::Welcome welcome_;
  Waiter waiter_;

  Mutex mutex_;
  std::condition_variable_any joined_or_failed_;
  std::optional<absl::StatusOr<Outcome>> joined_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<Session>> sessions_ ABSL_GUARDED_BY(mutex_);
  std::vector<Session*> idle_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace ringmend
