// How long a call waits for live ranks: it warns from time to time, and gives up at its timeout.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/call.h"
#include "server/config/settings.h"
#include "server/control/messenger.h"

namespace ringmend {

class CallTimeout {
 public:
  CallTimeout() = default;
  CallTimeout(const Settings& settings, const Call& call)
      : rank_(settings.rank), verb_(call.verb), timeout_(call.timeout.value_or(settings.timeout)) {}

  // Call it from a WaitCheck. It calls `late` only when a warning or the timeout is due, and names
  // the ranks that `late` returns.
  absl::Status Check(absl::Duration waited, absl::FunctionRef<LateRanks()> late);

 private:
  int rank_ = 0;
  Verb verb_ = Verb::kBarrier;
  absl::Duration timeout_;
  absl::Duration warned_;
};

}  // namespace ringmend
