#include "cli/bench/gpu.h"

#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/types.h"

namespace ringmend {
namespace {

int IntFromEnvironment(const char* variable, int fallback) {
  int number = 0;
  const bool found = absl::SimpleAtoi(absl::NullSafeStringView(std::getenv(variable)), &number);
  return found ? number : fallback;
}

}  // namespace

absl::StatusOr<Gpu*> ChooseBenchGpu(int index) {
  RINGMEND_ASSIGN(int count, Gpu::Count());
  if (IntFromEnvironment("LOCAL_WORLD_SIZE", 1) > count) {
    if (index == 0) Log(index, "ranks share a GPU, so the times say nothing about NCCL's speed");
    setenv("NCCL_HOSTID", absl::StrCat("rank", index).c_str(), /*replace=*/0);
    setenv("NCCL_NET", "Socket", /*replace=*/0);
    setenv("NCCL_SOCKET_IFNAME", "=lo", /*replace=*/0);
  }
  return Gpu::Open(IntFromEnvironment("LOCAL_RANK", index) % count);
}

absl::StatusOr<std::shared_ptr<void>> GpuBackend::Allocate(size_t bytes) {
  absl::StatusOr<std::shared_ptr<void>> host = BenchBackend::Allocate(bytes);
  if (host.ok()) {
    RINGMEND_ASSIGN(device_buffers_[host->get()], gpu_.Allocate(bytes));
  }
  return host;
}

absl::Status GpuBackend::RunOnce(const BenchCall& call) {
  const std::pair<std::byte*, size_t> buffers[] = {
      {call.input, call.input_count * SizeOf(call.dtype)},
      {call.output, call.output_count * SizeOf(call.dtype)}};
  for (const auto& [host, size] : buffers)
    RINGMEND_TRY(gpu_.Copy(DeviceBufferFor(host), host, size, nullptr));
  RINGMEND_TRY(Repeat(call, 1));
  for (const auto& [host, size] : buffers)
    RINGMEND_TRY(gpu_.Copy(host, DeviceBufferFor(host), size, nullptr));
  return gpu_.Synchronize(nullptr);
}

absl::Status GpuBackend::Repeat(const BenchCall& call, int64_t times) {
  BenchCall on_device = call;
  on_device.input = DeviceBufferFor(call.input);
  on_device.output = DeviceBufferFor(call.output);
  RINGMEND_TRY(inner_.Repeat(on_device, times));
  return gpu_.Synchronize(nullptr);
}

}  // namespace ringmend
