// NCCL, which is loaded on first use. No NCCL header is needed here.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "collectives/nccl/config.h"
#include "collectives/nccl/plan.h"

namespace ringmend {

// Its communicators are blocking, because a non-blocking one starts a thread for each launch. They
// can still be aborted safely, since the work of every call in a group waits for the group's end:
//
// - Init and Grow return the new communicator before they block.
// - Abort and Revoke set the flags that end a blocked call before they free or wait for anything.
//
// An error that a lost peer may have caused is UNAVAILABLE if NCCL blames a peer, and UNKNOWN if it
// blames the system or itself. Any other is INTERNAL.
class Nccl {
 public:
  // What the loaded version has.
  struct Features {
    bool shrink = false;
    bool revoke = false;
    bool grow = false;
  };

  // An error is INVALID_ARGUMENT, and says what is missing.
  static absl::StatusOr<const Nccl*> Load();

  virtual ~Nccl() = default;

  virtual Features features() const = 0;

  // Returns the ncclUniqueId that all members pass to Init, together with NCCL's version. With a
  // `parent`, it is the id for Grow.
  virtual absl::StatusOr<std::string> NewId(void* parent) const = 0;
  // Returns an error from any kernel so far. It does not block, and may run beside a launch.
  virtual absl::Status Poll(void* comm) const = 0;

  // Runs `body` between ncclGroupStart and ncclGroupEnd. The functions below belong in it.
  virtual absl::Status InGroup(absl::FunctionRef<absl::Status()> body) const = 0;

  // These create a communicator on the thread's current GPU. `comm` must outlive the group, whose
  // end may set it. Even after an error, it must be aborted if it is not null.
  virtual absl::Status Init(const std::string& id, int index, int size, const NcclConfig& config,
                            void*& comm) const = 0;
  // Aborting `parent` ends it. `excluded` are ranks of the parent.
  virtual absl::Status Shrink(void* parent, std::vector<int> excluded, void*& comm) const = 0;
  // `parent` is null on a new member.
  virtual absl::Status Grow(void* parent, const std::string& id, int index, int size,
                            const NcclConfig& config, void*& comm) const = 0;

  virtual absl::Status Add(void* comm, const NcclOp& op, void* stream) const = 0;

  // These end the communicator's kernels. The group's end then waits for all of them, also those
  // that have not started, and for NCCL's proxy threads, which can wait for other ranks. After
  // Abort it also frees the communicator, and so waits for the whole device and for the destruction
  // of every graph that has captured a call. It may never return.
  virtual absl::Status Revoke(void* comm) const = 0;
  virtual absl::Status Abort(void* comm) const = 0;
};

}  // namespace ringmend
