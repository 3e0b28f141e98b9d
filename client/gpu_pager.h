// Lets sync take GPU tensors. A worker reaches them page by page, as it does the tensors of another
// process, and so only if there is a replacement to send them to.
#pragma once

#include <memory>

#include "collectives/pager.h"

namespace ringmend {

bool IsSyncOnGpu(const Call& call);
// Whether NCCL could take each of the call's GPU tensors.
absl::Status CheckGpuTensorsOfSync(const Call& call);

// Copies between `bytes` and a dense GPU tensor, from `offset` on, after the work on its stream.
// `access` is what happens to the tensor.
absl::Status CopyGpuPage(const Tensor& tensor, size_t offset, MutableBytes bytes, Access access);

// For an embedded worker.
class GpuPager final : public Pager {
 public:
  explicit GpuPager(const Call& call);

  // The call, in which each GPU tensor is a host tensor without memory.
  const Call& paged_call() const { return paged_; }

  std::byte* staging() override;
  absl::Status Swap(std::span<const Page> stores, std::span<const Page> loads) override;

 private:
  const Call& call_;
  Call paged_;
  std::unique_ptr<std::byte[]> staging_;
};

}  // namespace ringmend
