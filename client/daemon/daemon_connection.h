// A trainer's hold on its daemon: a thread that trades heartbeats with it, and a pool of sessions.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/daemon/session.h"

namespace ringmend {

// Thread-safe.
class DaemonConnection {
 public:
  // See ConnectDaemon. The job may still be forming when it returns.
  static absl::StatusOr<std::shared_ptr<DaemonConnection>> Connect(
      const std::string& socket, const std::map<std::string, std::string>& settings,
      absl::Duration patience);
  ~DaemonConnection() { Detach(); }

  int rank() const { return welcome_.rank(); }
  bool continues() const { return welcome_.continues(); }
  // Waits for the job's members.
  absl::StatusOr<Outcome> AwaitJoined();

  // Lends `request` a session, and returns the daemon's answer. If there is none, this rank is out.
  absl::StatusOr<Outcome> With(absl::FunctionRef<absl::Status(Session&)> request);

  void Abort(const std::string& reason);
  // Hangs up. No request may be pending.
  void Detach();

 private:
  DaemonConnection(std::string socket, std::unique_ptr<MessageSocket> wire,
                   v1::local::Welcome welcome);
  void Listen();
  absl::StatusOr<Session*> TakeSession();
  // These return the first cause.
  absl::Status End(const absl::Status& cause);
  absl::Status LoseDaemon(const absl::Status& seen);

  const std::string socket_;
  const std::unique_ptr<MessageSocket> wire_;
  const v1::local::Welcome welcome_;
  Waiter waiter_;

  absl::Mutex mutex_;
  std::optional<absl::StatusOr<Outcome>> joined_ ABSL_GUARDED_BY(mutex_);
  absl::Status end_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<Session>> sessions_ ABSL_GUARDED_BY(mutex_);
  std::vector<Session*> idle_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace ringmend
