// Moves a benchmark's buffers to a GPU, for both Ringmend and plain NCCL.
#pragma once

#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "cli/bench/sweep.h"
#include "collectives/nccl/gpu.h"

namespace ringmend {

// This rank's GPU: that of LOCAL_RANK, or else of `index`. If the host has more ranks than GPUs,
// NCCL in this process is told to share them over sockets, which is good for checking results only.
absl::StatusOr<Gpu*> ChooseBenchGpu(int index);

// `inner` gets calls on device memory, and must order them on the default stream.
class GpuBackend final : public BenchBackend {
 public:
  GpuBackend(BenchBackend& inner, Gpu& gpu) : inner_(inner), gpu_(gpu) {}

  int index() const override { return inner_.index(); }
  int size() const override { return inner_.size(); }
  // Returns host memory, and allocates a device buffer of the same size to go with it.
  absl::StatusOr<std::shared_ptr<void>> Allocate(size_t bytes) override;
  absl::Status RunOnce(const BenchCall& call) override;
  absl::Status Repeat(const BenchCall& call, int64_t times) override;
  absl::StatusOr<double> Max(double value) override { return inner_.Max(value); }

 private:
  std::byte* DeviceBufferFor(const void* host) const {
    return static_cast<std::byte*>(device_buffers_.at(host).get());
  }

  BenchBackend& inner_;
  Gpu& gpu_;
  std::map<const void*, Gpu::Handle> device_buffers_;
};

}  // namespace ringmend
