// Turns a call into NCCL's operations, or refuses it.
#pragma once

#include <cstddef>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "collectives/call.h"

namespace ringmend {

// One NCCL operation. Its verb, type and op are all ones that NCCL supports.
struct NcclOp {
  Verb verb = Verb::kAllReduce;
  const void* from = nullptr;
  void* to = nullptr;
  size_t count = 0;
  int root = 0;  // A position among the members. For kSend and kRecv, the peer's.
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  int divisor = 1;  // What the output, which is then of bfloat16, is divided by afterwards.
};

struct NcclPlan {
  absl::InlinedVector<NcclOp, 1> ops;  // One NCCL group call. Empty if no data moves.
  // The listed parts of an all-gather or reduce-scatter, which its one operation needs side by side
  // in scratch memory.
  std::vector<void*> parts;
  size_t part_bytes = 0;
};

// Checks a GPU call that CheckCall and CheckMemory accept. Returns INVALID_ARGUMENT for what NCCL
// cannot compute exactly, and for tensors or a GPU that cannot be used. A process may use only the
// GPU of its first call.
absl::Status CheckGpuCall(const Call& call);

// Whether the stream of a call that CheckGpuCall accepts is capturing a CUDA graph.
bool IsCaptured(const Call& call);

// The members' plans fit together, whether each gives its parts as a list or as one tensor.
NcclPlan PlanFor(const Call& call, const Members& members, size_t index);

// NCCL connects to peers when it first needs them, and so waits for them in that launch. Operations
// with the same key nearly always need the same connections.
uint64_t ConnectionKey(const NcclOp& op);

}  // namespace ringmend
