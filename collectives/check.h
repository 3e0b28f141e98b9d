// Refuses a call before it begins. Every error is INVALID_ARGUMENT, and names the argument.
#pragma once

#include "absl/status/status.h"
#include "collectives/call.h"

namespace ringmend {

// Types, shapes, ops, ranks and the number of tensors. Nothing may run a call that fails this.
// Off the root, Gather must have no outputs and Scatter no inputs.
absl::Status CheckCall(const Call& call, int rank, const Members& members);

// Null, read-only and overlapping memory, in a call that CheckCall accepts.
absl::Status CheckMemory(const Call& call, int rank, const Members& members);

}  // namespace ringmend
