// Serves the requests of one of a trainer's sessions. See proto/ringmend/v1/local.proto.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "collectives/shm/wire.h"
#include "collectives/waiter.h"
#include "server/worker.h"

namespace ringmend {

// Starts after Attach, whose region has the id `room`, and returns when the session ends:
// INVALID_ARGUMENT if the trainer broke the protocol, or else an error of the wire.
absl::Status ServeSession(Worker& worker, Wire& wire, Waiter& waiter, uint64_t room);

// Sends Done.
absl::Status SendDone(Wire& wire, Waiter& waiter, const absl::StatusOr<Outcome>& outcome,
                      GroupId group = {});

}  // namespace ringmend
