// Collectives on GPU tensors, through one NCCL communicator that is made on first use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "collectives/communicator.h"
#include "collectives/host/host_communicator.h"
#include "collectives/nccl/watchdog.h"

namespace ringmend {

// A call begins with a signature exchange on `host`, so NCCL sees only calls that all members agree
// on. CheckGpuCall must have accepted the call. A failure after the signature exchange aborts all
// of the watchdog's communicators.
class NcclCommunicator final : public Communicator {
 public:
  struct Setup {
    Members members;
    size_t index = 0;
    absl::Duration timeout;  // For a call that has no timeout of its own.
    NcclWatchdog::Options options;
    // Broadcasts the first member's NCCL unique `id` to all members.
    std::function<absl::Status(std::string& id)> share;
  };

  NcclCommunicator(Setup setup, NcclWatchdog& watchdog, HostCommunicator& host, Waiter& waiter);
  ~NcclCommunicator() override;

  // Returns once the call is enqueued on its stream. A later failure is reported to `on_failure`. A
  // send or receive, and a call for another process (for which `pager` is not null), instead wait
  // until the kernel has completed on all members.
  absl::Status Run(const Call& call, uint64_t sequence, Pager* pager) override;

  // Runs the call after the work now on its stream, without blocking that stream, and waits for it.
  // OK means that the outputs are complete and valid.
  absl::Status RunToEnd(const Call& call, uint64_t sequence);

  // Returns an error if any kernel that has ended by now has failed, even if `on_failure` has not
  // run yet.
  absl::Status CheckErrors();

 private:
  absl::Status Execute(const Call& call, uint64_t sequence, bool& to_end);
  absl::Status Connect(const Call& call);
  absl::Status Launch(const Call& call, uint64_t sequence, std::vector<NcclOp> ops, bool to_end);
  absl::Status RecordEvent(void* stream, Gpu::Handle& event);

  const Setup setup_;
  NcclWatchdog& watchdog_;
  HostCommunicator& host_;
  Waiter& waiter_;

  Gpu* gpu_ = nullptr;
  Gpu::Handle stream_;
  Gpu::Handle input_ready_;  // Makes `stream_` wait for the caller's stream.
  std::shared_ptr<NcclWatchdog::WatchedComm> watched_;
};

}  // namespace ringmend
