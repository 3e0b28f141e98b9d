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
//   silent-peers  a dead peer hangs a kernel without any error, as it does over NVLink
//   slow-poll=N   ncclCommGetAsyncError takes N microseconds to return what it has found
//   version=N     what ncclGetVersion says
#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>
#include <string>

namespace ringmend::gpu_double {

// Unless `holds`, prints "double: RULE" and ends the process.
void Require(bool holds, const char* rule);

// Returns N for the fault "name=N", 1 if it is listed without a number, and 0 if it is not listed.
int Fault(const std::string& name);

// The device of the thread's current context, which must exist.
int CurrentDevice();

// Translates device memory to an address that a simulated kernel can access.
std::byte* Resolve(const void* address, size_t size);

void Enqueue(CUstream stream, std::function<void()> task);

// Polls.
void WaitUntil(const std::function<bool()>& condition);

}  // namespace ringmend::gpu_double
