// Takes the place of gpu.cc and library.cc in a build without CUDA.
#include "collectives/nccl/gpu.h"
#include "collectives/nccl/library.h"

namespace ringmend {
namespace {

absl::Status Absent() {
  return absl::InvalidArgumentError(
      "this build of Ringmend takes no GPU tensors: it was made without the CUDA toolkit or "
      "nccl.h");
}

}  // namespace

absl::StatusOr<int> Gpu::Count() { return Absent(); }
absl::StatusOr<Gpu*> Gpu::Open(int /*index*/) { return Absent(); }
absl::StatusOr<Gpu*> Gpu::WithUuid(absl::string_view /*uuid*/) { return Absent(); }
absl::StatusOr<const Nccl*> Nccl::Load() { return Absent(); }

}  // namespace ringmend
