// A trainer's GPU staging buffer, as its daemon maps it through CUDA IPC.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "server/group/nccl_comm_factory.h"

namespace ringmend {

namespace v1::local {
class Run;
}

// Puts the tensors of `call`, which was decoded from `run`, in the buffer that `run` lends, on a
// stream that follows the trainer's copies. An error is INVALID_ARGUMENT.
absl::Status ImportGpuTensors(NcclCommFactory& gpus, uint64_t session, const v1::local::Run& run,
                              Call& call);

}  // namespace ringmend
