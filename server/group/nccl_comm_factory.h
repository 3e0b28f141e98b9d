// What a worker's teams share for GPU tensors. It costs nothing until the first such call.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "collectives/nccl/communicator.h"
#include "collectives/nccl/watchdog.h"
#include "server/control/control.h"

namespace ringmend {

struct Site;

// What a daemon has mapped of its trainer's memory, for one session.
struct GpuImport {
  std::string terms;  // The message that it was mapped from.
  Gpu* gpu = nullptr;
  Gpu::Handle memory;
  Gpu::Handle copied;
  Gpu::Handle stream;
};

// Thread-safe.
class NcclCommFactory {
 public:
  // Whom a communicator joins.
  struct Circle {
    GroupId group{};
    uint64_t channel = 0;  // No other communicator of the job has it.
    Members members;
    std::vector<PeerInfo> cards;  // In any order. They must include every member's.
    // For a call that fails after it has returned. It may be null if all calls run to their end.
    std::function<void(const absl::Status& cause)> on_failure;
  };

  explicit NcclCommFactory(Site& site);

  // Refuses, with INVALID_ARGUMENT, a GPU call that this worker cannot run.
  absl::Status Admit(const Call& call);
  // For calls that were admitted. `host` and `waiter` must outlive it.
  std::unique_ptr<NcclCommunicator> NewCommunicator(Circle circle, HostCommunicator& host,
                                                    Waiter& waiter);

  NcclWatchdog& watchdog() { return watchdog_; }
  // False if the letter is of another kind.
  bool Deliver(const std::string& letter);
  // After all communicators are gone.
  void Stop();

  // The trainer frees what it has lent once it has closed the job, so closing returns all loans.
  std::shared_ptr<GpuImport> TakeImport(uint64_t session);
  void KeepImport(uint64_t session, std::shared_ptr<GpuImport> loan);
  void ReleaseImports();

 private:
  absl::Status Share(const Circle& circle, Waiter& waiter, std::string& id);

  Site& site_;
  NcclWatchdog watchdog_;
  std::once_flag told_interface_;

  absl::Mutex mutex_;
  std::map<uint64_t, std::string> ids_ ABSL_GUARDED_BY(mutex_);  // By channel.
  std::map<uint64_t, std::shared_ptr<GpuImport>> imports_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
