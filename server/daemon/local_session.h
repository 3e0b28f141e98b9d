// Serves the requests of one of a trainer's sessions. See proto/ringmend/v1/local.proto.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "collectives/base/message_socket.h"
#include "collectives/base/waiter.h"
#include "server/daemon/gpu_import.h"
#include "server/worker.h"

namespace ringmend {

// Starts after Attach, whose region has the id `staging`, and returns when the session ends:
// INVALID_ARGUMENT if the trainer broke the protocol, or else an error of the socket.
absl::Status ServeSession(Worker& worker, GpuImports& gpu_imports, MessageSocket& messages,
                          Waiter& waiter, uint64_t staging);

// Sends Done.
absl::Status SendDone(MessageSocket& messages, Waiter& waiter,
                      const absl::StatusOr<Outcome>& outcome, GroupId group = {});

}  // namespace ringmend
