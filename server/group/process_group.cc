#include "server/group/process_group.h"

namespace ringmend {

absl::StatusOr<Outcome> ProcessGroup::Run(const Call& call, Pager* pager) {
  const FlightRecorder::Clock::time_point start = FlightRecorder::Clock::now();
  absl::StatusOr<Outcome> outcome = Perform(call, pager);
  recorder_.Record(id(), begun(), call, start, outcome.status().code());
  return outcome;
}

}  // namespace ringmend
