// A trainer's GPU staging buffers, as its daemon maps them through CUDA IPC.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/status.h"
#include "collectives/base/mutex.h"
#include "collectives/call.h"

namespace ringmend {

namespace v1::local {
class Run;
}

// It keeps one mapping for each session, until that session names another buffer. Thread-safe.
class GpuImports {
 public:
  struct Mapping;

  // Leaks the mappings that are left. A stream may wait for ever on a trainer that died, and
  // unmapping would wait for that stream.
  ~GpuImports();

  // Points the tensors of `call`, which was decoded from `run`, into the buffer that `run` names,
  // on a stream that waits for the trainer's copies. An error is INVALID_ARGUMENT.
  absl::Status Import(uint64_t session, const v1::local::Run& run, Call& call);
  // Unmaps all buffers. The trainer frees them once it has closed the job.
  void Release();

 private:
  absl::Status MapTensors(uint64_t session, const v1::local::Run& run, Call& call);

  Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Mapping>> mappings_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
