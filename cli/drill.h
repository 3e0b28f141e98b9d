// `ringmend drill`, whose work is done by the Python package ringmend._drill.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace ringmend {

struct DrillOptions {
  int ranks = 0;
  int steps = 8;
  bool yes = false;
  std::vector<std::string> command;
};

// Replaces this process by the command's own interpreter, which runs the drill. It returns only
// if that fails.
absl::Status ExecDrill(const DrillOptions& options);

}  // namespace ringmend
