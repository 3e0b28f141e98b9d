// Puts the work of one call on a stream.
#pragma once

#include "absl/status/status.h"
#include "collectives/nccl/gpu.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/plan.h"

namespace ringmend {

// It blocks while NCCL connects to peers that the plan is the first to need.
absl::Status EnqueuePlan(const Nccl& nccl, Gpu& gpu, void* comm, const NcclPlan& plan,
                         void* stream);

}  // namespace ringmend
