// Statuses that name ranks, and the log.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "ringmend/outcome.h"

// Returns from the enclosing function unless `expression` is an OK absl::Status.
#define RINGMEND_TRY(expression)                          \
  do {                                                    \
    if (absl::Status tried = (expression); !tried.ok()) { \
      return tried;                                       \
    }                                                     \
  } while (false)

namespace ringmend {

// `status`, from which LostRanks now reads `ranks`.
absl::Status Blaming(absl::Status status, const std::vector<int>& ranks);

// `status` with `suffix` after its message, and the same blame.
absl::Status Extended(const absl::Status& status, absl::string_view suffix);

// What an algorithm returns when its link to `peer` fails. It blames no one yet: that peer may only
// have learnt of a loss sooner.
absl::Status LinkFailure(int peer, absl::string_view what);
std::optional<int> PeerOfLinkFailure(const absl::Status& status);

// "rank 2" or "ranks 2, 3". A long list is cut short.
std::string NameRanks(const std::vector<int>& ranks);

// Writes "ringmend[RANK]: TEXT" to standard error as one line, with control characters escaped.
// `ringmend run` looks in these lines for the phrases in cli/launch/job_events.cc.
void Log(int rank, absl::string_view text);

}  // namespace ringmend
