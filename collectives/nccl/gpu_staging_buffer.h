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
  // Copies what `rank` reads in `call`, and returns the same call on the buffer.
  absl::StatusOr<Call> Load(const Call& call, int rank);
  // Copies back what `rank` writes, once the staged call has run to its end.
  absl::Status Store(const Call& call, int rank);

  // These are for after Load. A buffer that was too small has been replaced.
  Gpu& gpu() const { return *gpu_; }
  const Gpu::Handle& memory() const { return memory_; }
  size_t size() const { return size_; }
  // Happens when the latest copies are done. It can be exported.
  const Gpu::Handle& copied() const { return copied_; }

 private:
  absl::Status Reserve(const Call& call);

  Gpu* gpu_ = nullptr;
  Gpu::Handle copied_;
  Gpu::Handle memory_;
  size_t size_ = 0;
};

}  // namespace ringmend
