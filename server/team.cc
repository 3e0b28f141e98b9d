#include "server/team.h"

namespace ringmend {

absl::StatusOr<Outcome> Team::Run(const Call& call, Pager* pager) {
  const Recorder::Clock::time_point start = Recorder::Clock::now();
  absl::StatusOr<Outcome> outcome = Perform(call, pager);
  recorder_.Record(id(), begun(), call, start, outcome.status().code());
  return outcome;
}

}  // namespace ringmend
