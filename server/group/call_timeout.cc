#include "server/group/call_timeout.h"

#include <algorithm>

#include "collectives/base/errors.h"

namespace ringmend {
namespace {

constexpr absl::Duration kWarningInterval = absl::Seconds(30);

}  // namespace

absl::Status CallTimeout::Check(absl::Duration waited, absl::FunctionRef<LateRanks()> late) {
  if (waited < warned_) warned_ = {};  // The wait has begun again.
  const bool over = waited >= timeout_;
  if (!over && waited < warned_ + std::min(kWarningInterval, timeout_ / 2)) return absl::OkStatus();
  warned_ = waited;

  const auto [ranks, stack] = late();
  const std::string whom = ranks.empty() ? "data, though every rank has arrived" : NameRanks(ranks);
  if (over) {
    return Blaming(absl::DeadlineExceededError(absl::StrCat(
                       "timed out after ", absl::FormatDuration(timeout_), " waiting for ", whom)),
                   ranks);
  }
  Log(rank_, absl::StrCat(NameOf(verb_), " has been waiting for ", whom, " for ",
                          absl::FormatDuration(absl::Trunc(waited, absl::Milliseconds(100))),
                          stack.empty() ? "" : "; ", stack));
  return absl::OkStatus();
}

}  // namespace ringmend
