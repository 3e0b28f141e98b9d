#include "collectives/nccl/gpu.h"

#include <cuda.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/nccl/symbols.h"
#include "collectives/types.h"

// clang-format off
#define RINGMEND_CUDA_FUNCTIONS(X)                                                              \
  X(cuInit) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetUuid)           \
  X(cuDevicePrimaryCtxRetain) X(cuCtxSetCurrent) X(cuCtxPushCurrent) X(cuCtxPopCurrent)         \
  X(cuPointerGetAttribute) X(cuStreamIsCapturing) X(cuStreamCreate) X(cuStreamDestroy)          \
  X(cuStreamSynchronize) X(cuStreamWaitEvent) X(cuEventCreate) X(cuEventDestroy)                \
  X(cuEventRecord) X(cuEventQuery) X(cuMemAlloc) X(cuMemFree) X(cuMemGetAddressRange)           \
  X(cuMemcpyAsync) X(cuIpcGetEventHandle) X(cuIpcOpenEventHandle) X(cuIpcGetMemHandle)          \
  X(cuIpcOpenMemHandle) X(cuIpcCloseMemHandle) X(cuThreadExchangeStreamCaptureMode)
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
  CudaGpu(int index, std::string uuid, CUcontext context)
      : index_(index), uuid_(std::move(uuid)), context_(context) {}

  int index() const override { return index_; }
  const std::string& uuid() const override { return uuid_; }
  absl::Status MakeCurrent() override {
    // In a stricter mode, this thread's queries would invalidate another thread's graph capture.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    RINGMEND_TRY(driver_.Check("cuThreadExchangeStreamCaptureMode",
                               driver_.cuThreadExchangeStreamCaptureMode(&mode)));
    return driver_.Check("cuCtxSetCurrent", driver_.cuCtxSetCurrent(context_));
  }

  absl::Status CheckUsable(const Tensor& tensor) override {
    if (tensor.stream == CU_STREAM_PER_THREAD) {
      return absl::InvalidArgumentError("other threads cannot reach a per-thread default stream");
    }
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    RINGMEND_TRY(RINGMEND_CUDA(cuStreamIsCapturing, AsStream(tensor.stream), &capture));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
      return absl::InvalidArgumentError("a call cannot be captured in a CUDA graph");
    }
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

  absl::StatusOr<Handle> NewEvent() override { return CreateEvent(0); }
  absl::StatusOr<Handle> NewExportableEvent() override {
    return CreateEvent(CU_EVENT_INTERPROCESS);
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

  absl::StatusOr<Handle> Allocate(size_t size) override {
    CUdeviceptr memory = 0;
    RINGMEND_TRY(
        Extended(RINGMEND_CUDA(cuMemAlloc, &memory, size), absl::StrCat(", for ", size, " bytes")));
    return Own(memory, driver_.cuMemFree);
  }
  absl::Status Copy(void* to, const void* from, size_t size, void* stream) override {
    if (size == 0) return absl::OkStatus();
    return RINGMEND_CUDA(cuMemcpyAsync, AsAddress(to), AsAddress(from), size, AsStream(stream));
  }

  absl::StatusOr<std::string> ExportEvent(const Handle& event) override {
    CUipcEventHandle exported{};
    RINGMEND_TRY(RINGMEND_CUDA(cuIpcGetEventHandle, &exported, AsEvent(event)));
    return std::string(exported.reserved, sizeof exported.reserved);
  }
  absl::StatusOr<Handle> ImportEvent(absl::string_view exported) override {
    CUipcEventHandle parsed{};
    RINGMEND_TRY(Parse(exported, parsed));
    CUevent event = nullptr;
    RINGMEND_TRY(RINGMEND_CUDA(cuIpcOpenEventHandle, &event, parsed));
    return Own(event, driver_.cuEventDestroy);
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

  absl::StatusOr<Handle> CreateEvent(unsigned flags) {
    CUevent event = nullptr;
    RINGMEND_TRY(RINGMEND_CUDA(cuEventCreate, &event, flags | CU_EVENT_DISABLE_TIMING));
    return Own(event, driver_.cuEventDestroy);
  }

  const Driver& driver_ = Driver::Get();
  const int index_;
  const std::string uuid_;
  CUctx_st* const context_;
  std::atomic<bool> leak_resources_ = false;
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
  return new CudaGpu(index, *std::move(uuid), context);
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
