// The only thread of a worker that calls NCCL. It launches kernels for other threads, polls the
// kernels in flight for errors and timeouts, and aborts communicators. Every wait for this thread
// is bounded, since ncclCommAbort can hang.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/base/waiter.h"
#include "collectives/nccl/gpu.h"
#include "collectives/nccl/library.h"

namespace ringmend {

// Thread-safe, except that each WatchedComm is for one thread at a time. The watchdog's thread
// starts with the first call to Register.
class NcclWatchdog {
 public:
  // One NCCL communicator, and its kernels in flight.
  struct WatchedComm;

  // The two callbacks run on the watchdog's thread, and never after Release. Either may be null.
  struct Options {
    uint64_t group = 0;
    uint64_t name = 0;  // Identifies the communicator to Reached.
    // Returns the ranks whose streams have not reached call `sequence`.
    std::function<std::vector<int>(uint64_t sequence)> late;
    // Runs before the kernels are aborted, and so before anyone can read their invalid outputs.
    std::function<void(const absl::Status& cause)> on_failure;
  };

  // A launched call, and the events recorded before and after it on its stream.
  struct Kernel {
    uint64_t sequence = 0;
    absl::Duration timeout;
    Gpu::Handle start;
    Gpu::Handle end;
  };

  // A call into NCCL. It may run after Perform has returned an error, so it must own what it uses.
  using Request = std::function<absl::Status(const Nccl& nccl, void*& comm)>;

  // `grace` is about how long the failure detector takes to declare a worker lost.
  NcclWatchdog(int rank, absl::Duration grace);
  ~NcclWatchdog();

  // All communicators must be on the same GPU. Waits on this communicator sleep in `waiter`.
  std::shared_ptr<WatchedComm> Register(const Nccl& nccl, Gpu& gpu, Waiter& waiter,
                                        Options options);
  // Ends the caller's use of the communicator. Its kernels may still finish.
  void Release(WatchedComm& watched);

  // Runs `request` on the watchdog's thread, and waits until NCCL has finished it. The caller must
  // then call Watch or Abort.
  absl::Status Perform(WatchedComm& watched, Request request);
  // Starts to watch the kernel that the request launched, if it launched one.
  void Watch(WatchedComm& watched, std::optional<Kernel> kernel);
  // Returns an error if any kernel that has ended by now has failed. It waits for no stream.
  absl::Status CheckErrors(WatchedComm& watched);
  // Waits until at most `most` kernels are pending, and the others have ended without error.
  absl::Status AwaitKernels(WatchedComm& watched, size_t most);
  // Returns an event of a finished kernel for reuse, or null.
  Gpu::Handle SpareEvent(WatchedComm& watched);

  // Fails all current communicators, and has the thread abort their kernels. It returns at once.
  void Abort(const absl::Status& cause);
  // Waits a bounded time for that abort to finish, and returns an error if it has not.
  absl::Status AwaitAbort();
  // Fails the communicators of a group. If their kernels do not finish within `grace`, all
  // communicators are aborted.
  void FailGroup(uint64_t group, const absl::Status& cause);
  // Waits for the kernels of one group, or of all groups. An interrupt aborts them.
  void Drain(std::optional<uint64_t> group);
  // Frees all communicators, and stops the thread. It waits only a bounded time.
  void Stop();

  // The sequence number of the last call that the named communicator's stream has reached.
  std::optional<uint64_t> Reached(uint64_t name) const;

 private:
  class State;
  // Shared with the thread, which outlives this object if an abort hangs.
  const std::shared_ptr<State> state_;
};

}  // namespace ringmend
