// Passes a session's GPU tensors to the daemon, in a staging buffer that it maps through CUDA IPC.
// The caller's stream never waits for the daemon, so a lost daemon cannot hang the GPU.
#pragma once

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/nccl/gpu_staging_buffer.h"
#include "ringmend/v1/local.pb.h"

namespace ringmend {

class GpuExport {
 public:
  // Starts copying the inputs into the buffer, and writes each tensor's offset into `run`.
  absl::Status StageInputs(const Call& call, int rank, v1::local::Run& run);
  // Starts copying the outputs out of the buffer, once the daemon has finished the call.
  absl::Status UnstageOutputs(const Call& call, int rank);

 private:
  absl::Status Export();

  GpuStagingBuffer staging_;
  v1::local::GpuStagingBuffer exported_;
  Gpu::Handle exported_memory_;  // The buffer that `exported_` describes.
  Gpu::Handle previous_memory_;  // Kept until the daemon has unmapped it.
};

}  // namespace ringmend
