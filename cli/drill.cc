#include "cli/drill.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <optional>

#include "absl/strings/str_cat.h"
#include "cli/launch/python_command.h"

namespace ringmend {
namespace {

// With -m, an interpreter that lacks the package would exit with 1, as a failed drill does.
constexpr char kDrillProgram[] = R"(import sys
try:
    from ringmend._drill.command import main
except ImportError as error:
    print(f"ringmend drill: {sys.executable} cannot import Ringmend: {error}", file=sys.stderr)
    sys.exit(2)
sys.exit(main()))";

}  // namespace

absl::Status ExecDrill(const DrillOptions& options) {
  const std::optional<PythonCommand> python = ParsePythonCommand(options.command);
  if (!python) {
    return absl::InvalidArgumentError(
        "give `python SCRIPT` or `python -m MODULE` after --, as in: "
        "ringmend drill -n 4 -- python train.py");
  }
  std::vector<std::string> words = python->interpreter;
  words.insert(words.end(),
               {"-c", kDrillProgram, absl::StrCat("--ranks=", options.ranks),
                absl::StrCat("--steps=", options.steps),
                "--launcher=" + std::filesystem::canonical("/proc/self/exe").string()});
  if (options.yes) words.emplace_back("--yes");
  for (const std::string& word : python->interpreter) words.push_back("--interpreter=" + word);
  // The prefix keeps a word such as "--" from meaning anything to the parser.
  for (const std::string& word : python->program) words.push_back("--program=:" + word);

  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  execvp(pointers[0], pointers.data());
  return absl::InvalidArgumentError(absl::StrCat("cannot run ", words[0], ": ", strerror(errno)));
}

}  // namespace ringmend
