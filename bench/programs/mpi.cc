// `ringmend bench --json` over MPI, for float32 sums. Run it under mpirun.
#include <mpi.h>

#include <cstdlib>
#include <iostream>

#include "bench/programs/flags.h"
#include "cli/bench/sweep.h"

namespace ringmend {
namespace {

// MPI ends the job on any error, so no call's result is read.
class MpiBackend : public BenchBackend {
 public:
  MpiBackend() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }
  ~MpiBackend() override { MPI_Finalize(); }

  int index() const override { return rank_; }
  int size() const override { return size_; }

  absl::Status Repeat(const BenchCall& call, int64_t times) override {
    if (call.dtype != DType::kFloat32) return absl::UnimplementedError("only float32 is timed");
    for (int64_t i = 0; i < times; ++i) Call(call);
    return absl::OkStatus();
  }

  absl::StatusOr<double> Max(double value) override {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }

 private:
  void Call(const BenchCall& call) const {
    const auto count = static_cast<int>(call.count);
    MPI_Comm world = MPI_COMM_WORLD;
    switch (call.collective) {
      case Verb::kAllReduce:
        MPI_Allreduce(MPI_IN_PLACE, call.input, count, MPI_FLOAT, MPI_SUM, world);
        break;
      case Verb::kSend:
        if ((rank_ ^ 1) == size_) break;
        if (rank_ % 2 == 0) MPI_Send(call.input, count, MPI_FLOAT, rank_ ^ 1, 0, world);
        MPI_Recv(call.input, count, MPI_FLOAT, rank_ ^ 1, 0, world, MPI_STATUS_IGNORE);
        if (rank_ % 2 == 1) MPI_Send(call.input, count, MPI_FLOAT, rank_ ^ 1, 0, world);
        break;
      case Verb::kBroadcast:
        MPI_Bcast(call.input, count, MPI_FLOAT, 0, world);
        break;
      case Verb::kReduce:
        MPI_Reduce(rank_ == 0 ? MPI_IN_PLACE : call.input, call.input, count, MPI_FLOAT, MPI_SUM, 0,
                   world);
        break;
      case Verb::kAllGather:
        MPI_Allgather(call.input, count, MPI_FLOAT, call.output, count, MPI_FLOAT, world);
        break;
      case Verb::kReduceScatter:
        MPI_Reduce_scatter_block(call.input, call.output, count, MPI_FLOAT, MPI_SUM, world);
        break;
      default:
        MPI_Alltoall(call.input, count, MPI_FLOAT, call.output, count, MPI_FLOAT, world);
        break;
    }
  }

  int rank_ = 0;
  int size_ = 0;
};

}  // namespace
}  // namespace ringmend

int main(int argc, char** argv) {
  const ringmend::BenchOptions options = ringmend::ParseBenchFlags(argc, argv);
  ringmend::MpiBackend backend;
  const absl::Status status = ringmend::Sweep(options, backend, std::cout);
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << status << '\n';
  return EXIT_FAILURE;
}
