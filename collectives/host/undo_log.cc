#include "collectives/host/undo_log.h"

#include <algorithm>
#include <new>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/kernels.h"
#include "collectives/layout.h"
#include "collectives/types.h"

namespace ringmend {
namespace {

// Small enough to stay in the cache between the two processes' copies.
constexpr size_t kBatchBytes = size_t{1} << 20;
static_assert(2 * kBatchBytes <= kStagingBytes && kBatchBytes % kMaxElementSize == 0);
constexpr size_t kChunkBytes = 4096;
// A larger log would not stay in the cache until the next call, and would push the tensors out.
constexpr size_t kLargestCachedLog = size_t{4} << 20;

// Gathers the pages of tensors in another process, so that many small ones take one round trip.
class Batch {
 public:
  Batch(Pager* pager, Access access) : pager_(pager), access_(access) {}

  absl::Status Add(const Extent& extent, std::byte* copy) {
    pages_.push_back({extent, used_});
    copies_.push_back(copy);
    used_ += extent.size;
    return used_ < kBatchBytes ? absl::OkStatus() : Flush();
  }

  absl::Status Flush() {
    if (pages_.empty()) return absl::OkStatus();
    const bool reads = access_ == Access::kRead;
    if (reads) RINGMEND_TRY(pager_->Swap({}, pages_));
    for (size_t i = 0; i < pages_.size(); ++i) {
      std::byte* page = pager_->staging() + pages_[i].at;
      CopyBytes({reads ? page : copies_[i], pages_[i].extent.size}, reads ? copies_[i] : page);
    }
    if (!reads) RINGMEND_TRY(pager_->Swap(pages_, {}));
    pages_.clear();
    copies_.clear();
    used_ = 0;
    return absl::OkStatus();
  }

 private:
  Pager* const pager_;
  const Access access_;
  std::vector<Page> pages_;
  std::vector<std::byte*> copies_;
  size_t used_ = 0;
};

}  // namespace

absl::Status UndoLog::Fit(const Call& call) {
  size_t size = 0;
  for (size_t i = 0; i < call.result_count(); ++i) size += BytesOf(call.outputs[i]);
  if (size > capacity_) {
    size_ = capacity_ = filled_ = 0;
    memory_.reset();
    memory_.reset(new (std::nothrow) std::byte[size]);
    if (!memory_) {
      return absl::ResourceExhaustedError(
          absl::StrCat("there is no memory for a copy of ", size, " bytes of tensors"));
    }
    capacity_ = size;
  }
  size_ = filled_ = size;
  return absl::OkStatus();
}

absl::Status UndoLog::Take(const Call& call, Pager* pager) {
  RINGMEND_TRY(Fit(call));
  return Copy(call, pager, Access::kRead);
}

absl::Status UndoLog::Reserve(const Call& call) {
  absl::Status status = Fit(call);
  filled_ = 0;
  is_saved_.reserve(kMaxBlockBytes / kChunkBytes);
  return status;
}

void UndoLog::BeginBlock(Bytes block) {
  block_ = block;
  is_saved_.assign((block.size() + kChunkBytes - 1) / kChunkBytes, 0);
}

void UndoLog::Save(Bytes range) {
  if (range.empty()) return;
  const auto offset = static_cast<size_t>(range.data() - block_.data());
  char* const chunks = is_saved_.data();
  char* const end = chunks + (offset + range.size() - 1) / kChunkBytes + 1;
  for (char* first = std::find(chunks + offset / kChunkBytes, end, 0); first != end;) {
    char* const last = std::find(first, end, 1);
    std::fill(first, last, 1);
    const size_t start = (first - chunks) * kChunkBytes;
    const size_t size = std::min((last - chunks) * kChunkBytes, block_.size()) - start;
    std::byte* const copy = memory_.get() + filled_ + start;
    if (size_ > kLargestCachedLog) {
      CopyPastCache(block_.subspan(start, size), copy);
    } else {
      CopyBytes(block_.subspan(start, size), copy);
    }
    first = std::find(last, end, 0);
  }
}

void UndoLog::EndBlock() {
  Save(block_);
  filled_ += block_.size();
  if (size_ > kLargestCachedLog) FinishCopiesPastCache();
}

absl::Status UndoLog::Copy(const Call& call, Pager* pager, Access access) const {
  Batch batch(pager, access);
  std::byte* copy = memory_.get();
  for (size_t number = 0; number < call.result_count(); ++number) {
    const Tensor& tensor = call.outputs[number];
    const Extent whole = Whole(call, number).Slice(0, memory_.get() + filled_ - copy);
    if (tensor.data == nullptr || whole.size == 0) {
      for (size_t start = 0; start < whole.size; start += kBatchBytes) {
        RINGMEND_TRY(batch.Add(whole.Slice(start, kBatchBytes), copy + start));
      }
    } else if (access == Access::kRead) {
      Pack(tensor, 0, {copy, whole.size});
    } else {
      Unpack(tensor, 0, {copy, whole.size});
    }
    copy += whole.size;
  }
  return batch.Flush();
}

}  // namespace ringmend
