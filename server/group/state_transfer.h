// How a sync's state travels from the donor to a newcomer, over a link of their own.
//
// The donor sends its epoch and a list of its tensors. If the newcomer has the same tensors it says
// so, takes their bytes, and says that it holds them all.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "collectives/base/waiter.h"
#include "collectives/call.h"
#include "collectives/host/progress_engine.h"
#include "collectives/link.h"
#include "health/ids.h"

namespace ringmend {

// The links of an epoch have its number as their channel.
inline constexpr uint64_t kStateTransferChannel = UINT64_MAX;

// One end. An error is the waiter's or a LinkFailure, unless it says otherwise. The waiter is
// restarted whenever a piece has moved.
class StateTransfer {
 public:
  StateTransfer(Peer peer, Waiter& waiter) : peer_(peer), waiter_(waiter), engine_(waiter, false) {}

  absl::Status Give(Epoch epoch, const Call& call, Bytes state);

  // The newcomer calls these three in turn.
  // FAILED_PRECONDITION if the donor's tensors are not those of `call`.
  absl::Status HearOffer(const Call& call, Epoch& epoch);
  absl::Status Take(MutableBytes state);
  absl::Status Confirm();

 private:
  absl::Status Write(Bytes bytes);
  absl::Status Read(MutableBytes bytes);

  const Peer peer_;
  Waiter& waiter_;
  ProgressEngine engine_;
};

}  // namespace ringmend
