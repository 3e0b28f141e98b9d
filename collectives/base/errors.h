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

// The same for an absl::StatusOr, whose value is moved into `target`: a variable, or a declaration
// of one. It is several statements, so it needs braces after an `if`.
#define RINGMEND_ASSIGN(target, ...) RINGMEND_ASSIGN_AT(__LINE__, target, __VA_ARGS__)
#define RINGMEND_ASSIGN_AT(line, ...) RINGMEND_ASSIGN_VIA(line, __VA_ARGS__)
// NOLINTBEGIN(bugprone-macro-parentheses)
#define RINGMEND_ASSIGN_VIA(line, target, ...)            \
  auto result_##line = (__VA_ARGS__);                     \
  if (!result_##line.ok()) return result_##line.status(); \
  target = *std::move(result_##line)
// NOLINTEND(bugprone-macro-parentheses)

namespace ringmend {

// Returns `status` with `ranks` attached, which LostRanks reads back.
absl::Status Blaming(absl::Status status, const std::vector<int>& ranks);

// Returns `status` with `suffix` appended to its message. The attached ranks are kept.
absl::Status Extended(const absl::Status& status, absl::string_view suffix);

// What an algorithm returns when its link to `peer` fails. It does not blame the peer, which may
// have closed the link because it learnt of another rank's loss first.
absl::Status LinkFailure(int peer, absl::string_view what);
std::optional<int> PeerOfLinkFailure(const absl::Status& status);

// "rank 2" or "ranks 2, 3". A long list is cut short.
std::string NameRanks(const std::vector<int>& ranks);

// Writes "ringmend[RANK]: TEXT" to standard error as one line, with control characters escaped.
// A negative rank is left out.
void Log(int rank, absl::string_view text);

}  // namespace ringmend
