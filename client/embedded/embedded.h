// The backend for a worker in the trainer's own process.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/backend.h"
#include "server/config/settings.h"

namespace ringmend {

// Returns once the job has formed.
absl::StatusOr<std::unique_ptr<Backend>> StartEmbedded(Settings settings);

}  // namespace ringmend
