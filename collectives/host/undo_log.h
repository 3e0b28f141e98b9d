// A dense copy of a call's outputs, from which they can be put back.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/host/staging_buffer.h"
#include "collectives/link.h"

namespace ringmend {

// It keeps its memory from one call to the next. An error is the pager's, or a lack of memory.
class UndoLog {
 public:
  // Makes bytes() as large as the outputs, with any content.
  absl::Status Fit(const Call& call);
  absl::Status Take(const Call& call, Pager* pager);
  // For the call that it was fitted to.
  absl::Status Restore(const Call& call, Pager* pager) { return Copy(call, pager, Access::kWrite); }

  MutableBytes bytes() const { return {memory_.get(), size_}; }

 private:
  absl::Status Copy(const Call& call, Pager* pager, Access access) const;

  std::unique_ptr<std::byte[]> memory_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace ringmend
