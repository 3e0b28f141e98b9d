// A dense copy of a call's results, from which their tensors can be restored if the call is rolled
// back.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "collectives/base/bytes.h"
#include "collectives/call.h"
#include "collectives/host/staging_buffer.h"

namespace ringmend {

// It is filled either all at once or, for a large call, just before each range is overwritten. The
// range is then in the cache already, which saves a pass over the tensors.
//
// Its memory is reused between calls. An error comes from the pager, or means out of memory.
class UndoLog {
 public:
  // Resizes bytes() to the size of the results, for the caller to fill.
  absl::Status Fit(const Call& call);
  // Calls Fit, and copies the results' tensors.
  absl::Status Take(const Call& call, Pager* pager);

  // Calls Fit, and leaves the log empty. Each block of the call then goes through the next three
  // methods, in order.
  absl::Status Reserve(const Call& call);
  void BeginBlock(Bytes block);
  // Call it before a range of the block is first overwritten. Ranges may overlap.
  void Save(Bytes range);
  // Saves the rest of the block, and so must come after a failure too.
  void EndBlock();

  // Copies what was taken, or the blocks that have ended, back to the tensors of the call that it
  // was made for.
  absl::Status Restore(const Call& call, Pager* pager) { return Copy(call, pager, Access::kWrite); }

  MutableBytes bytes() const { return {memory_.get(), size_}; }

 private:
  absl::Status Copy(const Call& call, Pager* pager, Access access) const;

  std::unique_ptr<std::byte[]> memory_;
  size_t size_ = 0;
  size_t capacity_ = 0;
  size_t filled_ = 0;  // The current block goes at this offset.
  Bytes block_;
  std::vector<char> is_saved_;  // For each chunk of the block.
};

}  // namespace ringmend
