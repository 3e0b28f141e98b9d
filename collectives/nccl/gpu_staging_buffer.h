// A copy of a call's GPU tensors in one buffer, so that NCCL never touches the caller's own. A
// daemon can map it, and a call that may have to run again keeps its input.
#pragma once

#include <cstddef>

#include "absl/status/statusor.h"
#include "collectives/call.h"
#include "collectives/nccl/gpu.h"

namespace ringmend {

// For one call at a time, always on the same GPU. Its copies are ordered on the call's stream, and
// nothing here waits for them.
class GpuStagingBuffer {
 public:
  // Copies in the tensors that `rank` reads, and returns the call with its tensors in the buffer.
  absl::StatusOr<Call> Load(const Call& call, int rank);
  // Copies back the tensors that `rank` writes. The staged call must have completed.
  absl::Status Store(const Call& call, int rank);

  // Valid after Load, which replaces the buffer if it was too small.
  Gpu& gpu() const { return *gpu_; }
  const Gpu::Handle& memory() const { return memory_; }
  size_t size() const { return size_; }
  // An exportable event that completes when the latest copies are done.
  const Gpu::Handle& copied() const { return copied_; }

 private:
  absl::Status Reserve(const Call& call);

  Gpu* gpu_ = nullptr;
  Gpu::Handle copied_;
  Gpu::Handle memory_;
  size_t size_ = 0;
};

}  // namespace ringmend
