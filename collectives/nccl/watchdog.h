// The one thread of a worker that calls NCCL. It launches for other threads, watches the kernels
// that are in flight, and aborts communicators. No other thread ever waits for it without a bound,
// since NCCL's abort can hang.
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

// Thread-safe. The methods that take a ward are for one thread at a time. Its thread starts with
// the first ward.
class NcclWatchdog {
 public:
  // One NCCL communicator.
  struct Ward;

  // The two functions run on the keeper's thread, until Release. Either may be null.
  struct Options {
    uint64_t group = 0;
    uint64_t name = 0;  // For Reached.
    // The ranks whose streams have not come to that call.
    std::function<std::vector<int>(uint64_t sequence)> late;
    // Runs before the kernels are aborted, so before anyone can read what they left.
    std::function<void(const absl::Status& cause)> on_failure;
  };

  // A launched call, between two events on its stream.
  struct Flight {
    uint64_t sequence = 0;
    absl::Duration timeout;
    Gpu::Handle start;
    Gpu::Handle end;
  };

  // An NCCL call. It may run after Perform has failed, so it must own what it uses.
  using Request = std::function<absl::Status(const Nccl& nccl, void*& comm)>;

  // `grace` is about the time that a verdict on a lost worker takes.
  NcclWatchdog(int rank, absl::Duration grace);
  ~NcclWatchdog();

  // All wards are on one GPU. `waiter` is where this ward's waits sleep.
  std::shared_ptr<Ward> Enrol(const Nccl& nccl, Gpu& gpu, Waiter& waiter, Options options);
  // Its last use. Its kernels may still finish.
  void Release(Ward& ward);

  // Waits until NCCL has finished the request. Watch, or else Abort, must follow.
  absl::Status Perform(Ward& ward, Request request);
  // Takes the flight that the request launched, if it launched one.
  void Watch(Ward& ward, std::optional<Flight> flight);
  // OK if no kernel that has ended by now has failed. It waits for no stream.
  absl::Status CheckErrors(Ward& ward);
  // Waits until no more than `most` of its flights are left, and the others ended without error.
  absl::Status AwaitFlights(Ward& ward, size_t most);
  // An event that a flight is done with, or null.
  Gpu::Handle SpareEvent(Ward& ward);

  // Fails every ward that there is now, and ends their kernels. It returns at once.
  void Abort(const absl::Status& cause);
  // Waits for that, within a bound. An error says that it is overdue.
  absl::Status AwaitAbort();
  // Fails the wards of a group. Their kernels have `grace` to finish, and then all are aborted.
  void FailGroup(uint64_t group, const absl::Status& cause);
  // Waits for the kernels of one group, or of all. If it is interrupted, they are aborted.
  void Drain(std::optional<uint64_t> group);
  // Frees everything, and ends the thread within a bound.
  void Stop();

  // The last call that the stream of the ward with that name has come to.
  std::optional<uint64_t> Reached(uint64_t name) const;

 private:
  class State;
  const std::shared_ptr<State> state_;  // Shared with the thread, which may outlive this.
};

}  // namespace ringmend
