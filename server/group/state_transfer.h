// How a sync's state travels from the donor to a learner, over a link of their own.
//
// The donor sends its epoch and a manifest of its tensors. If the learner has the same tensors it
// acknowledges that, receives their bytes, and acknowledges again.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "collectives/base/waiter.h"
#include "collectives/call.h"
#include "collectives/host/progress_engine.h"
#include "health/ids.h"
#include "server/control/channel.h"

namespace ringmend {

inline constexpr Channel kStateHandoffChannel{kWorldGroup, UINT64_MAX};

// One end. An error is the waiter's or a LinkFailure, unless it says otherwise. The waiter is
// restarted whenever a piece has moved.
class StateHandoff {
 public:
  StateHandoff(Peer peer, Waiter& waiter) : peer_(peer), waiter_(waiter), engine_(waiter) {}

  absl::Status Send(Epoch epoch, const Call& call, Bytes state);

  // The learner calls these three in turn.
  // FAILED_PRECONDITION if the donor's tensors are not those of `call`.
  absl::Status ReceiveManifest(const Call& call, Epoch& epoch);
  absl::Status ReceiveState(MutableBytes state);
  absl::Status Confirm();

 private:
  absl::Status Write(Bytes bytes);
  absl::Status Read(MutableBytes bytes);

  const Peer peer_;
  Waiter& waiter_;
  ProgressEngine engine_;
};

}  // namespace ringmend
