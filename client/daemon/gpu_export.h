// Lends a session's GPU tensors to the daemon, in a staging buffer that it maps through CUDA IPC.
// The caller's stream never waits for the daemon, so losing that cannot hang the GPU.
#pragma once

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/nccl/gpu_staging_buffer.h"
#include "ringmend/v1/local.pb.h"

namespace ringmend {

class GpuExport {
 public:
  // Starts copying the inputs, and adds to `run`, which lists the tensors, where they will be.
  absl::Status Lend(const Call& call, int rank, v1::local::Run& run);
  // After the daemon has run the call to its end: starts copying the outputs.
  absl::Status Collect(const Call& call, int rank);

 private:
  absl::Status Export();

  GpuStagingBuffer stage_;
  v1::local::GpuStagingBuffer exported_;
  Gpu::Handle lent_;      // The buffer that `exported_` describes.
  Gpu::Handle replaced_;  // The one before, while the daemon may still have it mapped.
};

}  // namespace ringmend
