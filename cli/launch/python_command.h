// Recognises the commands for which the launcher can keep a standby.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace ringmend {

struct PythonCommand {
  std::vector<std::string> interpreter;  // With its options.
  std::vector<std::string> program;      // SCRIPT, or "-m" and MODULE, and then the arguments.
};

// Splits `python [OPTIONS] SCRIPT ...` or `python [OPTIONS] -m MODULE ...`. Returns nothing for any
// other command, or if an option changes how the program is read, as -c, -i and -x do.
std::optional<PythonCommand> ParsePythonCommand(const std::vector<std::string>& command);

}  // namespace ringmend
