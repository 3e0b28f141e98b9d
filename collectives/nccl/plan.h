// Turns a call into NCCL's operations, or refuses it.
#pragma once

#include <cstddef>
#include <vector>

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
};

// Checks a GPU call that CheckCall and CheckMemory accept. Returns INVALID_ARGUMENT for what NCCL
// cannot compute exactly, and for tensors or a GPU that cannot be used. A process may use only the
// GPU of its first call.
absl::Status CheckGpuCall(const Call& call);

// Whether an all-gather or reduce-scatter gives its parts as a list of tensors rather than as one
// tensor. Members may differ in this.
bool ListsParts(const Call& call);

// The operations of one NCCL group call, or none if no data moves. `any_lists` says whether
// ListsParts is true on any member.
std::vector<NcclOp> PlanFor(const Call& call, const Members& members, size_t index, bool any_lists);

}  // namespace ringmend
