#include "collectives/nccl/gpu.h"

#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <forward_list>
#include <map>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/nccl/divide_kernel.h"
#include "collectives/nccl/symbols.h"
#include "collectives/types.h"

// clang-format off
#define RINGMEND_CUDA_FUNCTIONS(X)                                                              \
  X(cuInit) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetUuid)           \
  X(cuDevicePrimaryCtxRetain) X(cuCtxSetCurrent) X(cuCtxPushCurrent) X(cuCtxPopCurrent)         \
  X(cuPointerGetAttribute) X(cuStreamIsCapturing) X(cuStreamCreate) X(cuStreamDestroy)          \
  X(cuStreamSynchronize) X(cuStreamWaitEvent) X(cuEventCreate) X(cuEventDestroy)                \
  X(cuEventRecord) X(cuEventQuery) X(cuMemAlloc) X(cuMemFree) X(cuMemGetAddressRange)           \
  X(cuMemcpyAsync) X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle) X(cuIpcCloseMemHandle)            \
  X(cuThreadExchangeStreamCaptureMode) X(cuDeviceGetAttribute) X(cuMemHostAlloc)                \
  X(cuStreamWaitValue32) X(cuStreamWriteValue32) X(cuMemAllocAsync) X(cuMemFreeAsync)           \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuLaunchKernel)
// clang-format on

// Calls the driver in this device's context.
#define RINGMEND_CUDA(function, ...) Invoke(#function, driver_.function, __VA_ARGS__)

namespace ringmend {
namespace {

struct Driver {
  Driver() {
    Symbols symbols("the NVIDIA driver", "libcuda.so.1");
    RINGMEND_CUDA_FUNCTIONS(RINGMEND_FIND_SYMBOL)
    status = symbols.status();
    if (!status.ok()) return;
    CUresult result = cuInit(0);
    if (result == CUDA_SUCCESS) result = cuDeviceGetCount(&count);
    if (result == CUDA_SUCCESS) return;
    status = absl::InvalidArgumentError(
        absl::StrCat("GPU tensors need a GPU, and the driver offers none: ", Explain(result)));
  }

  static const Driver& Get() {
    static const Driver* const driver = new Driver();
    return *driver;
  }

  std::string Explain(CUresult result) const {
    const char* text = nullptr;
    cuGetErrorString(result, &text);
    return absl::StrCat(text == nullptr ? "unknown" : text, " (CUDA error ", result, ")");
  }

  absl::Status Check(const char* function, CUresult result) const {
    if (result == CUDA_SUCCESS) return absl::OkStatus();
    return absl::InternalError(absl::StrCat(function, " failed: ", Explain(result)));
  }

  absl::StatusOr<std::string> UuidOf(int index) const {
    CUdevice device = 0;
    CUuuid uuid{};
    RINGMEND_TRY(Check("cuDeviceGet", cuDeviceGet(&device, index)));
    RINGMEND_TRY(Check("cuDeviceGetUuid", cuDeviceGetUuid(&uuid, device)));
    return std::string(uuid.bytes, sizeof uuid.bytes);
  }

  RINGMEND_CUDA_FUNCTIONS(RINGMEND_DECLARE_SYMBOL)
  absl::Status status;
  int count = 0;
};

CUdeviceptr AsAddress(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
CUstream AsStream(void* stream) { return static_cast<CUstream>(stream); }
CUevent AsEvent(const Gpu::Handle& event) { return static_cast<CUevent>(event.get()); }

template <typename Exported>
absl::Status Parse(absl::string_view bytes, Exported& exported) {
  if (bytes.size() != sizeof exported) return absl::InvalidArgumentError("a malformed IPC handle");
  std::memcpy(&exported, bytes.data(), sizeof exported);
  return absl::OkStatus();
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu(int index, std::string uuid, int capability, CUcontext context)
      : index_(index), uuid_(std::move(uuid)), capability_(capability), context_(context) {}

  int index() const override { return index_; }
  const std::string& uuid() const override { return uuid_; }
  absl::Status MakeCurrent() override {
    // In a stricter mode, this thread's queries would invalidate another thread's graph capture.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    RINGMEND_TRY(driver_.Check("cuThreadExchangeStreamCaptureMode",
                               driver_.cuThreadExchangeStreamCaptureMode(&mode)));
    return driver_.Check("cuCtxSetCurrent", driver_.cuCtxSetCurrent(context_));
  }
  absl::Status WithContext(absl::FunctionRef<absl::Status()> work) override {
    RINGMEND_TRY(driver_.Check("cuCtxPushCurrent", driver_.cuCtxPushCurrent(context_)));
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    const absl::Cleanup restore = [&] {
      driver_.cuThreadExchangeStreamCaptureMode(&mode);
      CUcontext popped = nullptr;
      driver_.cuCtxPopCurrent(&popped);
    };
    return work();
  }
  bool ReducesFloat8() const override { return capability_ >= 9; }

  absl::Status CheckUsable(const Tensor& tensor) override {
    if (tensor.stream == CU_STREAM_PER_THREAD) {
      return absl::InvalidArgumentError("other threads cannot reach a per-thread default stream");
    }
    RINGMEND_TRY(IsCapturing(tensor.stream).status());
    if (CountOf(tensor.shape) == 0) return absl::OkStatus();
    int owner = -1;
    const CUresult result = InContext(driver_.cuPointerGetAttribute, &owner,
                                      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, AsAddress(tensor.data));
    if (result == CUDA_ERROR_INVALID_VALUE || (result == CUDA_SUCCESS && owner != index_)) {
      return absl::InvalidArgumentError(absl::StrCat("its memory is not on GPU ", index_));
    }
    return driver_.Check("cuPointerGetAttribute", result);
  }

  absl::StatusOr<Handle> NewStream() override {
    CUstream stream = nullptr;
    RINGMEND_TRY(RINGMEND_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    return Own(stream, driver_.cuStreamDestroy);
  }
  absl::Status Synchronize(void* stream) override {
    return RINGMEND_CUDA(cuStreamSynchronize, AsStream(stream));
  }
  absl::StatusOr<bool> IsCapturing(void* stream) override {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    RINGMEND_TRY(RINGMEND_CUDA(cuStreamIsCapturing, AsStream(stream), &capture));
    return capture != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  absl::StatusOr<Handle> NewEvent() override {
    CUevent event = nullptr;
    RINGMEND_TRY(RINGMEND_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
    return Own(event, driver_.cuEventDestroy);
  }
  absl::Status Record(const Handle& event, void* stream) override {
    return RINGMEND_CUDA(cuEventRecord, AsEvent(event), AsStream(stream));
  }
  absl::StatusOr<bool> QueryEvent(const Handle& event) override {
    const CUresult result = InContext(driver_.cuEventQuery, AsEvent(event));
    if (result == CUDA_ERROR_NOT_READY) return false;
    RINGMEND_TRY(driver_.Check("cuEventQuery", result));
    return true;
  }
  absl::Status StreamWaitEvent(const Handle& event, void* stream) override {
    return RINGMEND_CUDA(cuStreamWaitEvent, AsStream(stream), AsEvent(event), 0U);
  }

  absl::StatusOr<std::shared_ptr<Flag>> NewFlag() override {
    std::unique_lock lock(flags_mutex_);
    while (spare_flags_.empty()) {
      lock.unlock();
      RINGMEND_TRY(AddSpareFlags());
      lock.lock();
    }
    std::forward_list<Flag*> taken;  // Its node goes back later, which then allocates nothing.
    taken.splice_after(taken.before_begin(), spare_flags_, spare_flags_.before_begin());
    lock.unlock();
    Flag* const flag = taken.front();
    flag->store(0);
    return std::shared_ptr<Flag>(flag, [this, taken = std::move(taken)](Flag*) mutable {
      const std::lock_guard held(flags_mutex_);
      spare_flags_.splice_after(spare_flags_.before_begin(), taken);
    });
  }
  // With unified addressing, the device sees pinned memory at the host's address.
  absl::Status StreamWaitValue(const void* counter, uint32_t value, void* stream) override {
    return RINGMEND_CUDA(cuStreamWaitValue32, AsStream(stream), AsAddress(counter), value,
                         unsigned{CU_STREAM_WAIT_VALUE_GEQ});
  }
  absl::Status StreamWriteValue(void* counter, uint32_t value, void* stream) override {
    return RINGMEND_CUDA(cuStreamWriteValue32, AsStream(stream), AsAddress(counter), value, 0U);
  }

  absl::StatusOr<Handle> Allocate(size_t size) override {
    CUdeviceptr memory = 0;
    RINGMEND_TRY(
        Extended(RINGMEND_CUDA(cuMemAlloc, &memory, size), absl::StrCat(", for ", size, " bytes")));
    return Own(memory, driver_.cuMemFree);
  }
  absl::StatusOr<void*> AllocateOnStream(size_t size, void* stream) override {
    CUdeviceptr memory = 0;
    RINGMEND_TRY(Extended(RINGMEND_CUDA(cuMemAllocAsync, &memory, size, AsStream(stream)),
                          absl::StrCat(", for ", size, " bytes")));
    return reinterpret_cast<void*>(memory);
  }
  absl::Status FreeOnStream(void* memory, void* stream) override {
    return RINGMEND_CUDA(cuMemFreeAsync, AsAddress(memory), AsStream(stream));
  }
  absl::Status Copy(void* to, const void* from, size_t size, void* stream) override {
    if (size == 0) return absl::OkStatus();
    return RINGMEND_CUDA(cuMemcpyAsync, AsAddress(to), AsAddress(from), size, AsStream(stream));
  }
  absl::Status DivideBFloat16(void* data, size_t count, int divisor, void* stream) override {
    constexpr unsigned kThreads = 256;
    constexpr size_t kMostBlocks = 4096;
    RINGMEND_ASSIGN(CUfunction kernel, DivideKernel());
    const auto blocks = static_cast<unsigned>(std::min(count / kThreads + 1, kMostBlocks));
    auto by = static_cast<float>(divisor);
    void* arguments[] = {static_cast<void*>(&data), &count, &by};
    return RINGMEND_CUDA(cuLaunchKernel, kernel, blocks, 1U, 1U, kThreads, 1U, 1U, 0U,
                         AsStream(stream), +arguments, nullptr);
  }

  absl::StatusOr<std::string> ExportMemory(const Handle& memory) override {
    CUipcMemHandle exported{};
    RINGMEND_TRY(RINGMEND_CUDA(cuIpcGetMemHandle, &exported, AsAddress(memory.get())));
    return std::string(exported.reserved, sizeof exported.reserved);
  }
  absl::StatusOr<Handle> ImportMemory(absl::string_view exported, size_t size) override {
    CUipcMemHandle parsed{};
    RINGMEND_TRY(Parse(exported, parsed));
    CUdeviceptr address = 0;
    RINGMEND_TRY(
        RINGMEND_CUDA(cuIpcOpenMemHandle, &address, parsed, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    Handle memory = Own(address, driver_.cuIpcCloseMemHandle);
    CUdeviceptr base = 0;
    size_t mapped = 0;
    RINGMEND_TRY(RINGMEND_CUDA(cuMemGetAddressRange, &base, &mapped, address));
    if (size <= mapped - (address - base)) return memory;
    return absl::InvalidArgumentError("the shared GPU memory is smaller than it was said to be");
  }

  void LeakResources() override { leak_resources_ = true; }

 private:
  template <typename Function, typename... Arguments>
  CUresult InContext(Function function, Arguments... arguments) const {
    CUresult result = driver_.cuCtxPushCurrent(context_);
    if (result != CUDA_SUCCESS) return result;
    result = function(arguments...);
    CUcontext popped = nullptr;
    driver_.cuCtxPopCurrent(&popped);
    return result;
  }

  template <typename Function, typename... Arguments>
  absl::Status Invoke(const char* name, Function function, Arguments... arguments) const {
    return driver_.Check(name, InContext(function, arguments...));
  }

  template <typename Object>
  Handle Own(Object object, CUresult (*release)(Object)) {
    return {reinterpret_cast<void*>(object), [this, object, release](void*) {
              if (!leak_resources_) InContext(release, object);
            }};
  }

  absl::StatusOr<CUfunction> DivideKernel() {
    const std::lock_guard lock(divide_mutex_);
    if (divide_ != nullptr) return divide_;
    CUmodule module = nullptr;
    RINGMEND_TRY(RINGMEND_CUDA(cuModuleLoadData, &module, kDivideKernel));
    RINGMEND_TRY(RINGMEND_CUDA(cuModuleGetFunction, &divide_, module, kDivideKernelName));
    return divide_;
  }

  // Pinned memory is never freed, since that would wait for the whole device.
  absl::Status AddSpareFlags() {
    constexpr size_t kFlags = 64;
    constexpr size_t kFlagSpacing = 64;
    void* page = nullptr;
    RINGMEND_TRY(WithContext([&] {
      return RINGMEND_CUDA(cuMemHostAlloc, &page, kFlags * kFlagSpacing,
                           unsigned{CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP});
    }));
    const std::lock_guard lock(flags_mutex_);
    for (size_t number = 0; number < kFlags; ++number) {
      spare_flags_.push_front(new (static_cast<std::byte*>(page) + number * kFlagSpacing) Flag());
    }
    return absl::OkStatus();
  }

  const Driver& driver_ = Driver::Get();
  const int index_;
  const std::string uuid_;
  const int capability_;  // The major version.
  CUctx_st* const context_;
  std::atomic<bool> leak_resources_ = false;
  std::mutex divide_mutex_;
  CUfunction divide_ = nullptr;
  std::mutex flags_mutex_;
  std::forward_list<Flag*> spare_flags_;
};

absl::StatusOr<Gpu*> Retain(int index) {
  const Driver& driver = Driver::Get();
  absl::StatusOr<std::string> uuid = driver.UuidOf(index);
  RINGMEND_TRY(uuid.status());
  CUdevice device = 0;
  CUcontext context = nullptr;
  RINGMEND_TRY(driver.Check("cuDeviceGet", driver.cuDeviceGet(&device, index)));
  RINGMEND_TRY(
      driver.Check("cuDevicePrimaryCtxRetain", driver.cuDevicePrimaryCtxRetain(&context, device)));
  int capability = 0;
  RINGMEND_TRY(
      driver.Check("cuDeviceGetAttribute",
                   driver.cuDeviceGetAttribute(
                       &capability, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)));
  return new CudaGpu(index, *std::move(uuid), capability, context);
}

}  // namespace

absl::StatusOr<int> Gpu::Count() {
  RINGMEND_TRY(Driver::Get().status);
  return Driver::Get().count;
}

absl::StatusOr<Gpu*> Gpu::Open(int index) {
  const absl::StatusOr<int> count = Count();
  RINGMEND_TRY(count.status());
  if (index < 0 || index >= *count) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no GPU ", index, ": this process sees ", *count));
  }
  static std::mutex mutex;
  static auto* const gpus = new std::map<int, Gpu*>();
  const std::lock_guard lock(mutex);
  if (const auto found = gpus->find(index); found != gpus->end()) return found->second;
  const absl::StatusOr<Gpu*> gpu = Retain(index);
  if (gpu.ok()) return (*gpus)[index] = *gpu;
  return absl::InvalidArgumentError(
      absl::StrCat("GPU ", index, " cannot be used: ", gpu.status().message()));
}

absl::StatusOr<Gpu*> Gpu::WithUuid(absl::string_view uuid) {
  RINGMEND_TRY(Driver::Get().status);
  for (int index = 0; index < Driver::Get().count; ++index) {
    const absl::StatusOr<std::string> own = Driver::Get().UuidOf(index);
    if (own.ok() && *own == uuid) return Open(index);
  }
  return absl::InvalidArgumentError("the tensor's GPU is not among its CUDA_VISIBLE_DEVICES");
}

}  // namespace ringmend
