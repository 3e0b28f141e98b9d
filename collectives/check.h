// Validates a call before it runs. Every error is INVALID_ARGUMENT, and names the argument.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "collectives/call.h"

namespace ringmend {

// Checks types, shapes, ops, ranks and the number of tensors. A call that fails this must never be
// run. On ranks other than the root, gather must have no outputs and scatter no inputs.
absl::Status CheckCall(const Call& call, int rank, const Members& members);

// Checks for null, read-only and overlapping memory. CheckCall must have accepted the call.
absl::Status CheckMemory(const Call& call, int rank, const Members& members);

// The error for a call that fails a check: the verb's name, followed by `words`.
template <typename... Words>
absl::Status Refuse(const Call& call, const Words&... words) {
  return absl::InvalidArgumentError(absl::StrCat(NameOf(call.verb), ": ", words...));
}

}  // namespace ringmend
