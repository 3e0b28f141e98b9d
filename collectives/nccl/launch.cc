#include "collectives/nccl/launch.h"

#include "collectives/base/errors.h"

namespace ringmend {
namespace {

absl::Status EnqueueOps(const Nccl& nccl, Gpu& gpu, void* comm, std::span<const NcclOp> ops,
                        void* stream) {
  RINGMEND_TRY(nccl.InGroup([&] {
    for (const NcclOp& op : ops) RINGMEND_TRY(nccl.Add(comm, op, stream));
    return absl::OkStatus();
  }));
  for (const NcclOp& op : ops) {
    if (op.divisor > 1) RINGMEND_TRY(gpu.DivideBFloat16(op.to, op.count, op.divisor, stream));
  }
  return absl::OkStatus();
}

absl::Status EnqueueThroughScratch(const Nccl& nccl, Gpu& gpu, void* comm, const NcclPlan& plan,
                                   std::byte* scratch, void* stream) {
  NcclOp op = plan.ops[0];
  const bool gathers = op.verb == Verb::kAllGather;
  if (gathers) {
    op.to = scratch;
    RINGMEND_TRY(EnqueueOps(nccl, gpu, comm, {&op, 1}, stream));
  }
  std::byte* place = scratch;
  for (void* part : plan.parts) {
    RINGMEND_TRY(gpu.Copy(gathers ? part : place, gathers ? place : part, plan.part_bytes, stream));
    place += plan.part_bytes;
  }
  op.from = scratch;
  return gathers ? absl::OkStatus() : EnqueueOps(nccl, gpu, comm, {&op, 1}, stream);
}

}  // namespace

absl::Status EnqueuePlan(const Nccl& nccl, Gpu& gpu, void* comm, const NcclPlan& plan,
                         void* stream) {
  if (plan.parts.empty()) return EnqueueOps(nccl, gpu, comm, plan.ops, stream);
  RINGMEND_ASSIGN(void* scratch, gpu.AllocateOnStream(plan.parts.size() * plan.part_bytes, stream));
  absl::Status status =
      EnqueueThroughScratch(nccl, gpu, comm, plan, static_cast<std::byte*>(scratch), stream);
  status.Update(gpu.FreeOnStream(scratch, stream));
  return status;
}

}  // namespace ringmend
