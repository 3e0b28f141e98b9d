// A `ringmend run` under a test's control.
#pragma once

#include <csignal>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/support/process.h"

namespace ringmend::test {

// A launcher, all of whose descendants can be found.
class Launcher : public Process {
 public:
  explicit Launcher(const Command& arguments, const Command& wrapper = {},
                    const std::string& mark = UniqueName())
      : Process("launcher", wrapper + Command{Cli(), "run"} + arguments, {{"JOB_MARK", mark}}),
        mark_(mark) {}

  std::vector<pid_t> Processes() const { return ProcessesWith("JOB_MARK", mark_); }
  bool LeavesNoProcess() const {
    return Eventually([this] { return Processes().empty(); });
  }
  // The process whose file /proc/PID/`file` has `text` in it.
  std::optional<pid_t> Find(const std::string& file, const std::string& text) const {
    for (const pid_t pid : Processes()) {
      if (absl::StrContains(ReadFile(absl::StrCat("/proc/", pid, "/", file)), text)) return pid;
    }
    return std::nullopt;
  }
  void SignalOne(const std::string& file, const std::string& text, int signal) const {
    const std::optional<pid_t> pid = Find(file, text);
    if (!pid) FAIL() << "no process has " << text;
    ASSERT_EQ(kill(*pid, signal), 0);
  }
  testing::AssertionResult EndsWith(const std::string& line, int code) {
    if (testing::AssertionResult exits = Exits(code); !exits) return exits;
    if (absl::EndsWith(Output(), "ringmend run: " + line + "\n"))
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the last line is not \"" << line << "\"";
  }

 private:
  const std::string mark_;
};

inline Command Shell(int ranks, const std::string& script) {
  return {"-n", absl::StrCat(ranks), "--embedded", "--", "sh", "-c", script};
}

}  // namespace ringmend::test
