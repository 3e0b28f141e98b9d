#include "client/daemon/gpu_export.h"

#include <utility>

#include "collectives/base/errors.h"

namespace ringmend {

absl::Status GpuExport::Lend(const Call& call, int rank, v1::local::Run& run) {
  const absl::StatusOr<Call> staged = stage_.Load(call, rank);
  RINGMEND_TRY(staged.status());
  if (lent_ != stage_.memory()) RINGMEND_TRY(Export());
  *run.mutable_gpu() = exported_;
  size_t number = 0;
  for (auto* entries : {run.mutable_outputs(), run.mutable_inputs()}) {
    for (v1::local::Tensor& entry : *entries) {
      entry.set_offset(static_cast<std::byte*>(staged->tensor(number++).data) -
                       static_cast<std::byte*>(lent_.get()));
    }
  }
  return absl::OkStatus();
}

absl::Status GpuExport::Export() {
  Gpu& gpu = stage_.gpu();
  RINGMEND_TRY(Take(gpu.ExportMemory(stage_.memory()), *exported_.mutable_memory()));
  if (!lent_) RINGMEND_TRY(Take(gpu.ExportEvent(stage_.copied()), *exported_.mutable_copied()));
  exported_.set_uuid(gpu.uuid());
  exported_.set_size(stage_.size());
  replaced_ = std::exchange(lent_, stage_.memory());
  return absl::OkStatus();
}

absl::Status GpuExport::Collect(const Call& call, int rank) {
  replaced_.reset();
  return stage_.Store(call, rank);
}

}  // namespace ringmend
