// The standard library reports a lack of memory or of threads by throwing. The library's interface
// returns errors instead, and its state must stay consistent, so callers catch these where they can
// still clean up.
#pragma once

#include <new>
#include <system_error>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace ringmend {

// Returns what `work` returns, an absl::Status or StatusOr, or RESOURCE_EXHAUSTED if it throws one
// of these two.
template <typename Work>
auto CatchExhaustion(Work work) -> decltype(work()) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("it is out of memory");
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "it cannot start a thread, for lack of memory or by a limit on processes: ", error.what()));
  }
}

}  // namespace ringmend
