#include "server/daemon/gpu_import.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/types.h"
#include "ringmend/v1/local.pb.h"

namespace ringmend {

namespace {

namespace local = v1::local;

absl::Status Map(const local::GpuStagingBuffer& stage, GpuImport& loan) {
  RINGMEND_TRY(Take(Gpu::WithUuid(stage.uuid()), loan.gpu));
  RINGMEND_TRY(Take(loan.gpu->ImportMemory(stage.memory(), stage.size()), loan.memory));
  RINGMEND_TRY(Take(loan.gpu->ImportEvent(stage.copied()), loan.copied));
  return Take(loan.gpu->NewStream(), loan.stream);
}

absl::Status Place(const GpuImport& loan, uint64_t size,
                   const google::protobuf::RepeatedPtrField<local::Tensor>& entries,
                   TensorList::Storage& tensors) {
  for (int index = 0; index < entries.size(); ++index) {
    Tensor& tensor = tensors[index];
    const uint64_t offset = entries[index].offset();
    if (offset > size || BytesOf(tensor) > size - offset) {
      return absl::InvalidArgumentError("a tensor is outside the shared memory");
    }
    tensor.data = static_cast<std::byte*>(loan.memory.get()) + offset;
    tensor.device = {DeviceType::kCuda, loan.gpu->index()};
    tensor.stream = loan.stream.get();
  }
  return absl::OkStatus();
}

absl::Status Borrow(NcclCommFactory& gpus, uint64_t session, const local::Run& run, Call& call) {
  std::string terms = run.gpu().SerializeAsString();
  std::shared_ptr<GpuImport> loan = gpus.TakeImport(session);
  if (!loan || loan->terms != terms) {
    loan = std::make_shared<GpuImport>(GpuImport{std::move(terms)});
    RINGMEND_TRY(Map(run.gpu(), *loan));
  }
  gpus.KeepImport(session, loan);
  RINGMEND_TRY(Place(*loan, run.gpu().size(), run.outputs(), call.outputs));
  RINGMEND_TRY(Place(*loan, run.gpu().size(), run.inputs(), call.inputs));
  return loan->gpu->Follow(loan->copied, loan->stream.get());
}

}  // namespace

absl::Status ImportGpuTensors(NcclCommFactory& gpus, uint64_t session, const local::Run& run,
                              Call& call) {
  const absl::Status status = Borrow(gpus, session, run, call);
  if (status.ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the daemon cannot reach the GPU tensors: ", status.message()));
}

}  // namespace ringmend
