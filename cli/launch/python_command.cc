#include "cli/launch/python_command.h"

#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace ringmend {
namespace {

// The options that take no value, and that a standby can be given as they are.
constexpr char kPlainOptions[] = "-bBdEIOPqRsSuv";

// Such as python, python3.12 and python3.14t.
bool IsPython(absl::string_view path) {
  absl::string_view name = path.substr(path.rfind('/') + 1);
  return absl::ConsumePrefix(&name, "python") &&
         name.find_first_not_of("0123456789.dt") == absl::string_view::npos;
}

}  // namespace

std::optional<PythonCommand> ParsePythonCommand(const std::vector<std::string>& command) {
  if (command.empty() || !IsPython(command.front())) return std::nullopt;
  for (auto word = command.begin() + 1; word != command.end(); ++word) {
    if (!word->starts_with('-')) {
      return PythonCommand{{command.begin(), word}, {word, command.end()}};
    }
    if (*word == "-" || word->starts_with("--")) return std::nullopt;
    // Options may share a word, and the rest of it is the value of the first that takes one.
    const size_t at = word->find_first_not_of(kPlainOptions);
    if (at == std::string::npos) continue;
    const char option = (*word)[at];
    const std::string value = word->substr(at + 1);
    if (value.empty() && word + 1 == command.end()) return std::nullopt;
    if (option == 'm') {
      PythonCommand python = {{command.begin(), word}, {"-m"}};
      if (at > 1) python.interpreter.push_back(word->substr(0, at));
      if (!value.empty()) python.program.push_back(value);
      python.program.insert(python.program.end(), word + 1, command.end());
      return python;
    }
    if (option != 'W' && option != 'X') return std::nullopt;
    if (value.empty()) ++word;
  }
  return std::nullopt;
}

}  // namespace ringmend
