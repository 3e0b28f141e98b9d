// NCCL, which is loaded on first use. No NCCL header is needed here.
#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "collectives/nccl/plan.h"

namespace ringmend {

// Its communicators are non-blocking: after Init and Launch, only Poll and Abort may follow until
// Poll has returned true. One thread must make all calls on a communicator.
//
// An error that a lost peer may have caused is UNAVAILABLE if NCCL blames a peer, and UNKNOWN if it
// blames the system. Any other is INTERNAL.
class Nccl {
 public:
  // An error is INVALID_ARGUMENT, and says what is missing.
  static absl::StatusOr<const Nccl*> Load();

  virtual ~Nccl() = default;

  // Returns the ncclUniqueId that all members pass to Init, together with NCCL's version.
  virtual absl::StatusOr<std::string> NewId() const = 0;
  // Creates a communicator on the thread's current GPU. Even after an error, `comm` must be aborted
  // if it is not null.
  virtual absl::Status Init(const std::string& id, int index, int size, void*& comm) const = 0;
  virtual absl::Status Launch(void* comm, std::span<const NcclOp> ops, void* stream) const = 0;
  // Returns whether the last Init or Launch has finished, or an error from it or any earlier
  // kernel.
  virtual absl::StatusOr<bool> Poll(void* comm) const = 0;
  // Aborts the communicators' kernels and frees the communicators. It synchronizes the whole
  // device, and may never return.
  virtual void Abort(std::span<void* const> comms) const = 0;
};

}  // namespace ringmend
