#include "collectives/nccl/gpu_staging_buffer.h"

#include <algorithm>

#include "collectives/base/errors.h"
#include "collectives/types.h"

namespace ringmend {
namespace {

constexpr size_t kAlignment = 256;
// CUDA packs smaller allocations into a shared block, and an IPC handle would expose all of it.
constexpr size_t kGranule = size_t{2} << 20;

size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
size_t AlignedSize(const Tensor& tensor) { return RoundUp(BytesOf(tensor), kAlignment); }

}  // namespace

absl::Status GpuStagingBuffer::Reserve(const Call& call) {
  if (!copied_) {
    RINGMEND_ASSIGN(gpu_, Gpu::Open(call.tensor(0).device.index));
    RINGMEND_ASSIGN(copied_, gpu_->NewExportableEvent());
  }
  size_t needed = 1;
  for (size_t number = 0; number < call.tensor_count(); ++number) {
    needed += AlignedSize(call.tensor(number));
  }
  if (needed <= size_) return absl::OkStatus();
  // Freeing synchronizes the device, so grow geometrically to replace the buffer only rarely.
  const size_t size = RoundUp(std::max(needed, size_ + size_ / 2), kGranule);
  RINGMEND_ASSIGN(memory_, gpu_->Allocate(size));
  size_ = size;
  return absl::OkStatus();
}

absl::StatusOr<Call> GpuStagingBuffer::Load(const Call& call, int rank) {
  RINGMEND_TRY(Reserve(call));
  void* const stream = call.tensor(0).stream;
  // The previous call's copies may have been on another stream.
  RINGMEND_TRY(gpu_->StreamWaitEvent(copied_, stream));
  Call staged = call;
  auto* place = static_cast<std::byte*>(memory_.get());
  size_t number = 0;
  for (TensorList::Storage* list : {&staged.outputs, &staged.inputs}) {
    for (Tensor& tensor : *list) {
      if (Reads(call, rank, number++)) {
        RINGMEND_TRY(gpu_->Copy(place, tensor.data, BytesOf(tensor), stream));
      }
      tensor.data = place;
      place += AlignedSize(tensor);
    }
  }
  RINGMEND_TRY(gpu_->Record(copied_, stream));
  return staged;
}

absl::Status GpuStagingBuffer::Store(const Call& call, int rank) {
  void* const stream = call.tensor(0).stream;
  const auto* place = static_cast<const std::byte*>(memory_.get());
  for (size_t number = 0; number < call.tensor_count(); ++number) {
    const Tensor& tensor = call.tensor(number);
    if (Writes(call, rank, number)) {
      RINGMEND_TRY(gpu_->Copy(tensor.data, place, BytesOf(tensor), stream));
    }
    place += AlignedSize(tensor);
  }
  return gpu_->Record(copied_, stream);
}

}  // namespace ringmend
