// `ringmend bench --device cuda --json` over plain, blocking NCCL calls, for float32 sums. Run it
// under `ringmend run --embedded`: a group on the host carries NCCL's id and the times.
#include <nccl.h>

#include <cstdlib>
#include <iostream>

#include "absl/types/span.h"
#include "bench/programs/flags.h"
#include "cli/bench_gpu.h"
#include "collectives/base/errors.h"
#include "collectives/nccl/symbols.h"
#include "ringmend/ringmend.h"

// clang-format off
#define RINGMEND_BENCH_FUNCTIONS(X)                                               \
  X(ncclGetErrorString) X(ncclGetUniqueId) X(ncclCommInitRank) X(ncclCommDestroy) \
  X(ncclAllReduce) X(ncclBroadcast) X(ncclReduce) X(ncclAllGather) X(ncclReduceScatter)
// clang-format on

namespace ringmend {
namespace {

class NcclBackend final : public BenchBackend {
 public:
  explicit NcclBackend(Group& group) : group_(group) {}

  absl::Status Start() {
    Symbols symbols("NCCL", "libnccl.so.2");
    RINGMEND_BENCH_FUNCTIONS(RINGMEND_FIND_SYMBOL)
    RINGMEND_TRY(symbols.status());
    ncclUniqueId id{};
    if (index() == 0) RINGMEND_TRY(Check(ncclGetUniqueId(&id)));
    RINGMEND_TRY(group_.Broadcast(id.internal, 0).status());
    return Check(ncclCommInitRank(&comm_, size(), id, index()));
  }
  absl::Status Finish() { return Check(ncclCommDestroy(comm_)); }

  int index() const override { return group_.index(); }
  int size() const override { return group_.size(); }

  absl::Status Repeat(const BenchCall& call, int64_t times) override {
    if (call.dtype != DType::kFloat32) return absl::UnimplementedError("only float32 is timed");
    for (int64_t i = 0; i < times; ++i) RINGMEND_TRY(Check(Call(call)));
    return absl::OkStatus();
  }

  absl::StatusOr<double> Max(double value) override {
    RINGMEND_TRY(group_.AllReduce(absl::MakeSpan(&value, 1), ReduceOp::kMax).status());
    return value;
  }

  RINGMEND_BENCH_FUNCTIONS(RINGMEND_DECLARE_SYMBOL)

 private:
  absl::Status Check(ncclResult_t result) const {
    return result == ncclSuccess ? absl::OkStatus()
                                 : absl::InternalError(ncclGetErrorString(result));
  }

  ncclResult_t Call(const BenchCall& call) const {
    std::byte* x = call.input;
    switch (call.collective) {
      case Verb::kAllReduce:
        return ncclAllReduce(x, x, call.count, ncclFloat32, ncclSum, comm_, nullptr);
      case Verb::kBroadcast:
        return ncclBroadcast(x, x, call.count, ncclFloat32, 0, comm_, nullptr);
      case Verb::kReduce:
        return ncclReduce(x, x, call.count, ncclFloat32, ncclSum, 0, comm_, nullptr);
      case Verb::kAllGather:
        return ncclAllGather(x, call.output, call.count, ncclFloat32, comm_, nullptr);
      case Verb::kReduceScatter:
        return ncclReduceScatter(x, call.output, call.count, ncclFloat32, ncclSum, comm_, nullptr);
      default:
        return ncclInvalidUsage;
    }
  }

  Group& group_;
  ncclComm_t comm_ = nullptr;
};

absl::Status Run(const BenchOptions& options) {
  absl::StatusOr<Group> group = Init();
  RINGMEND_TRY(group.status());
  RINGMEND_ASSIGN(Gpu * gpu, ChooseBenchGpu(group->index()));
  RINGMEND_TRY(gpu->MakeCurrent());
  NcclBackend nccl(*group);
  RINGMEND_TRY(nccl.Start());
  GpuBackend backend(nccl, *gpu);
  RINGMEND_TRY(Sweep(options, backend, std::cout));
  return nccl.Finish();
}

}  // namespace
}  // namespace ringmend

int main(int argc, char** argv) {
  const absl::Status status = ringmend::Run(ringmend::ParseBenchFlags(argc, argv));
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
