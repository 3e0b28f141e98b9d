#include "cli/bench/bench.h"

#include <iostream>
#include <utility>

#include "absl/types/span.h"
#include "cli/bench/gpu.h"
#include "cli/bench/sweep.h"
#include "collectives/base/errors.h"
#include "ringmend/ringmend.h"

namespace ringmend {
namespace {

class RingmendBackend : public BenchBackend {
 public:
  RingmendBackend(Group group, bool shared, Device device = {})
      : group_(std::move(group)),
        members_(group_.members()),
        index_(group_.index()),
        shared_(shared),
        device_(device) {}

  int index() const override { return index_; }
  int size() const override { return static_cast<int>(members_.size()); }

  absl::StatusOr<std::shared_ptr<void>> Allocate(size_t bytes) override {
    if (!shared_) return BenchBackend::Allocate(bytes);
    absl::StatusOr<Buffer> buffer = group_.Empty({static_cast<int64_t>(bytes)}, DType::kUInt8);
    RINGMEND_TRY(buffer.status());
    const auto owner = std::make_shared<Buffer>(*std::move(buffer));
    return std::shared_ptr<void>(owner, owner->data());
  }

  absl::Status Repeat(const BenchCall& call, int64_t times) override {
    Tensor input(call.input, call.dtype, {static_cast<int64_t>(call.input_count)});
    Tensor output(call.output, call.dtype, {static_cast<int64_t>(call.output_count)});
    input.device = output.device = device_;
    for (int64_t i = 0; i < times; ++i) RINGMEND_TRY(Call(call, input, output).status());
    return absl::OkStatus();
  }

  absl::StatusOr<double> Max(double value) override {
    const auto outcome = group_.AllReduce(absl::MakeSpan(&value, 1), ReduceOp::kMax);
    RINGMEND_TRY(outcome.status());
    if (outcome->members != members_) {
      return absl::UnavailableError("the members have changed, which voids the figures");
    }
    return value;
  }

 private:
  absl::StatusOr<Outcome> Call(const BenchCall& call, const Tensor& input, const Tensor& output) {
    switch (call.collective) {
      case Verb::kAllReduce:
        if (call.output_count > 0) {
          return group_.AllReduce(input,
                                  {.op = call.op, .out = output, .compress = call.compression});
        }
        if (call.compression == Compression::kNone) return group_.AllReduce(input, call.op);
        return group_.AllReduce(input, {.op = call.op, .compress = call.compression});
      case Verb::kSend:
        return PingPong(input);
      case Verb::kBroadcast:
        return group_.Broadcast(input, members_[0]);
      case Verb::kReduce:
        return group_.Reduce(input, members_[0], call.op);
      case Verb::kAllGather:
        return group_.AllGather(output, input);
      case Verb::kReduceScatter:
        return group_.ReduceScatter(output, input, call.op);
      default:
        return group_.AllToAll(output, input);
    }
  }

  absl::StatusOr<Outcome> PingPong(const Tensor& tensor) {
    if ((index() ^ 1) == size()) return Outcome{members_};
    const int peer = members_[index() ^ 1];
    if (index() % 2 == 0) RINGMEND_TRY(group_.Send(tensor, peer).status());
    absl::StatusOr<Outcome> received = group_.Recv(tensor, peer);
    return index() % 2 == 0 || !received.ok() ? received : group_.Send(tensor, peer);
  }

  Group group_;
  const Members members_;
  const int index_;
  const bool shared_;
  const Device device_;
};

}  // namespace

absl::Status RunBench(const BenchOptions& options) {
  RINGMEND_ASSIGN(Group job, Init());
  const Members all = job.members();
  absl::StatusOr<Group> group = options.subgroup
                                    ? job.Subgroup({all.begin(), all.end()}, {.continues = false})
                                    : std::move(job);
  RINGMEND_TRY(group.status());
  if (options.device == "cuda") {
    RINGMEND_ASSIGN(Gpu * gpu, ChooseBenchGpu(group->index()));
    RingmendBackend inner(*std::move(group), /*shared=*/false, {DeviceType::kCuda, gpu->index()});
    GpuBackend backend(inner, *gpu);
    return Sweep(options, backend, std::cout);
  }
  RingmendBackend backend(*std::move(group), options.shared);
  return Sweep(options, backend, std::cout);
}

}  // namespace ringmend
