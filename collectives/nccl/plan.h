// Turns a call into NCCL's operations, or refuses it.
#pragma once

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"

namespace ringmend {

// Its verb, type and op are ones that NCCL has.
struct NcclOp {
  Verb verb = Verb::kAllReduce;
  const void* from = nullptr;
  void* to = nullptr;
  size_t count = 0;
  int root = 0;  // A position among the members. For kSend and kRecv, the peer's.
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
};

// For a call on a GPU that CheckCall and CheckMemory accept. Refuses, with INVALID_ARGUMENT, what
// NCCL cannot do exactly, and tensors or a GPU that cannot be used. A process keeps to the GPU of
// its first call.
absl::Status CheckGpuCall(const Call& call);

// Whether a list holds the parts of an all-gather or a reduce-scatter. Members may differ in this.
bool ListsParts(const Call& call);

// The operations of one NCCL group call, which are none if nothing moves. `any_lists` says whether
// ListsParts holds on any member.
std::vector<NcclOp> PlanFor(const Call& call, const Members& members, size_t index, bool any_lists);

}  // namespace ringmend
