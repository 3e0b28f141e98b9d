// A test double of the CUDA driver and of NCCL, built as libcuda.so.1 and libnccl.so.2. Streams are
// threads, device memory is shared memory that faults when the host touches it, and kernels move
// their data between processes over sockets. A broken rule ends the process.
//
// GPU_DOUBLE_FAULTS is a comma-separated list of:
//
//   hang=N        the process's Nth kernel runs until it is aborted
//   fail=N        that kernel ends at once with garbage, and an asynchronous error
//   fail-after=N  it does so only after N microseconds
//   hang-init     a communicator never becomes ready
//   hang-abort    ncclCommAbort ends the kernels, and then never returns
//   shared-proxy  an abort or revoke waits until the peers have closed their side, as with PXN
//   silent-peers  a dead peer hangs a kernel without any error, as it does over NVLink
//   truncated     a dead peer is an internal error, as it is when its last message was cut short
//   one-queue     kernels run in the order of their launch, as with NCCL_LAUNCH_ORDER_IMPLICIT
//   version=N     what ncclGetVersion says. Newer functions end the process
//   capability=N  the major compute capability, in place of 9
//   trace         prints "nccl: ..." for each launch, and each communicator that is made or ended
#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace ringmend::gpu_double {

// Unless `holds`, prints "double: RULE" and ends the process.
void Require(bool holds, const char* rule);

// Returns N for the fault "name=N", 1 if it is listed without a number, and 0 if it is not listed.
int Fault(const std::string& name);

// The device of the thread's current context, which must exist.
int CurrentDevice();

// Translates device memory to an address that a simulated kernel can access.
std::byte* Resolve(const void* address, size_t size);

// If the stream is capturing, the task goes into its graph instead, which keeps a copy of it.
void Enqueue(CUstream stream, std::function<void()> task);

// Each node enqueues its work on the stream on which the graph is launched.
using Graph = std::vector<std::function<void(CUstream)>>;
// Starts or, with null, ends a capture. Returns the graph that was being captured.
Graph* SetCapture(CUstream stream, Graph* graph);
Graph* CaptureOf(CUstream stream);
inline bool IsCapturing(CUstream stream) { return CaptureOf(stream) != nullptr; }

// Frees device memory without waiting for any stream.
void Free(CUdeviceptr address);

// Host memory from cuMemHostAlloc.
bool IsPinned(const void* address);

// Polls.
void WaitUntil(const std::function<bool()>& condition);

}  // namespace ringmend::gpu_double
