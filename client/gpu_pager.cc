#include "client/gpu_pager.h"

#include <algorithm>

#include "collectives/base/errors.h"
#include "collectives/check.h"
#include "collectives/nccl/gpu.h"
#include "collectives/nccl/plan.h"

namespace ringmend {
namespace {

bool IsOnGpu(const Tensor& tensor) { return tensor.device.type == DeviceType::kCuda; }

}  // namespace

bool IsSyncOnGpu(const Call& call) {
  return call.verb == Verb::kSync && std::ranges::any_of(call.outputs, IsOnGpu);
}

absl::Status CheckGpuTensorsOfSync(const Call& call) {
  Call part{.verb = Verb::kSync};
  std::ranges::copy_if(call.outputs, std::back_inserter(part.outputs), IsOnGpu);
  RINGMEND_TRY(CheckGpuCall(part));
  return IsCaptured(part) ? Refuse(call, "a CUDA graph cannot capture it") : absl::OkStatus();
}

absl::Status CopyGpuPage(const Tensor& tensor, size_t offset, MutableBytes bytes, Access access) {
  RINGMEND_ASSIGN(Gpu * gpu, Gpu::Open(tensor.device.index));
  std::byte* device = static_cast<std::byte*>(tensor.data) + offset;
  const bool reads = access == Access::kRead;
  RINGMEND_TRY(gpu->Copy(reads ? bytes.data() : device, reads ? device : bytes.data(), bytes.size(),
                         tensor.stream));
  return gpu->Synchronize(tensor.stream);
}

GpuPager::GpuPager(const Call& call) : call_(call), paged_(call) {
  for (Tensor& tensor : paged_.outputs) {
    if (IsOnGpu(tensor)) tensor = Tensor(static_cast<void*>(nullptr), tensor.dtype, tensor.shape);
  }
}

std::byte* GpuPager::staging() {
  if (!staging_) staging_ = std::make_unique_for_overwrite<std::byte[]>(kStagingBytes);
  return staging_.get();
}

absl::Status GpuPager::Swap(std::span<const Page> stores, std::span<const Page> loads) {
  for (const auto& [pages, access] :
       {std::pair(stores, Access::kWrite), std::pair(loads, Access::kRead)}) {
    for (const auto& [extent, at] : pages) {
      RINGMEND_TRY(CopyGpuPage(call_.tensor(extent.tensor), extent.offset,
                               {staging() + at, extent.size}, access));
    }
  }
  return absl::OkStatus();
}

}  // namespace ringmend
