// Reads the small files that settings name.
#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ringmend {

// Returns the file's first `most` bytes, without a byte-order mark.
absl::StatusOr<std::string> ReadFileStart(absl::string_view path, size_t most);

}  // namespace ringmend
