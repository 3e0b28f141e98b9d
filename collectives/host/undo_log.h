// A dense copy of a call's outputs, from which they can be restored if the call is rolled back.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/status.h"
#include "collectives/base/bytes.h"
#include "collectives/call.h"
#include "collectives/host/staging_buffer.h"

namespace ringmend {

// Its memory is reused between calls. An error comes from the pager, or means out of memory.
class UndoLog {
 public:
  // Resizes bytes() to the size of the outputs, without copying them.
  absl::Status Fit(const Call& call);
  // Calls Fit, and copies the outputs.
  absl::Status Take(const Call& call, Pager* pager);
  // Copies bytes() back to the outputs. `call` must be the one last given to Fit or Take.
  absl::Status Restore(const Call& call, Pager* pager) { return Copy(call, pager, Access::kWrite); }

  MutableBytes bytes() const { return {memory_.get(), size_}; }

 private:
  absl::Status Copy(const Call& call, Pager* pager, Access access) const;

  std::unique_ptr<std::byte[]> memory_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace ringmend
