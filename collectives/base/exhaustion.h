// For a lack of memory, threads or descriptors in code that cannot return an error: destructors,
// the library's own threads, and gRPC. Elsewhere, see resources.h.
#pragma once

#include "absl/status/status.h"

namespace ringmend {

// Keeps some memory in reserve. When `new` fails anywhere in the process, the reserve is freed and
// the allocation is tried again, which leaves a rank enough to leave its job in order. Only then
// does the program's own new-handler run, or std::bad_alloc get thrown.
//
// Returns RESOURCE_EXHAUSTED if the reserve has been freed and cannot be allocated again. The rank
// should then leave. Thread-safe, and one load while the reserve is held.
absl::Status EnsureMemoryReserve();

// gRPC aborts or uses a null pointer when it cannot get one of these, often without a message. This
// makes the process name the resource first, on SIGABRT and SIGSEGV unless it handles them already.
void ExplainAborts();

}  // namespace ringmend
