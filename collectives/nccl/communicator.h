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

// A call begins with the roll call of `host`, so NCCL sees only calls that all members agree on.
// It must be one that CheckGpuCall accepts. A failure after the roll call aborts all of the
// keeper's communicators.
class NcclCommunicator final : public Communicator {
 public:
  struct Setup {
    Members members;
    size_t index = 0;
    absl::Duration timeout;  // For a call that has none.
    NcclWatchdog::Options options;
    // Gives every member the `id` that the first one passes.
    std::function<absl::Status(std::string& id)> share;
  };

  NcclCommunicator(Setup setup, NcclWatchdog& watchdog, HostCommunicator& host, Waiter& waiter);
  ~NcclCommunicator() override;

  // Returns once the call is ordered on its stream, and a failure after that goes to `on_failure`.
  // A transfer, and a call for another process (which `pager` tells), run to their end instead,
  // on all members.
  absl::Status Run(const Call& call, uint64_t sequence, Pager* pager) override;

  // Runs the call after what its stream holds now, without holding up that stream. OK means that
  // the outputs are complete and valid.
  absl::Status RunToEnd(const Call& call, uint64_t sequence);

  // OK if no call whose kernel has ended by now has failed, though `on_failure` may be yet to come.
  absl::Status CheckErrors();

 private:
  absl::Status Execute(const Call& call, uint64_t sequence, bool& to_end);
  absl::Status Connect(const Call& call);
  absl::Status Launch(const Call& call, uint64_t sequence, std::vector<NcclOp> ops, bool to_end);
  absl::Status Mark(void* stream, Gpu::Handle& event);

  const Setup setup_;
  NcclWatchdog& watchdog_;
  HostCommunicator& host_;
  Waiter& waiter_;

  Gpu* gpu_ = nullptr;
  Gpu::Handle stream_;
  Gpu::Handle handover_;  // An event, from the caller's stream to this one.
  std::shared_ptr<NcclWatchdog::Ward> ward_;
};

}  // namespace ringmend
