// A real process under a test's control.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "cli/launch/process.h"

namespace ringmend::test {

using Command = std::vector<std::string>;

// The bound on every wait. It is there to end a hang, and says nothing about speed.
inline constexpr absl::Duration kPatience = absl::Seconds(60);

// Polls until `condition` holds. False if it still does not after `limit`.
bool Eventually(absl::FunctionRef<bool()> condition, absl::Duration limit = kPatience);

// The path of a program that this project builds, which is beside the running one.
std::string Program(const std::string& name);
inline std::string Cli() { return Program("ringmend"); }
inline std::string Trainer() { return Program("test_trainer"); }  // See trainer.cc.

Command operator+(Command front, const Command& back);

// Its standard output and error go to one log, which is printed if the test fails. It dies with
// this object or with the thread that started it, so even a test that crashes leaves none.
class Process {
 public:
  // `variables` are added to this process's own, less those that start with RINGMEND_.
  Process(std::string name, const Command& command, const Environment& variables = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  std::string Output() const;
  bool Running();

  void Signal(int signal);
  void Kill();    // Returns once it is dead.
  void Freeze();  // Returns once it has stopped.
  void Thaw();

  // Waits until `text` has appeared that many times. Fails at once if the process ends first.
  testing::AssertionResult Prints(const std::string& text, int times = 1);
  testing::AssertionResult NeverPrinted(const std::string& text) const;  // So far.
  // Waits for the end. A death by signal N counts as 128 + N.
  testing::AssertionResult Exits(int code);
  std::optional<int> Wait(absl::Duration limit = kPatience);

 private:
  const std::string name_;
  const int log_;
  pid_t pid_ = -1;
  std::optional<int> exit_code_;
};

// Runs `command` to its end, and holds if it exits with 0.
testing::AssertionResult Succeeds(const Command& command, absl::Duration limit = kPatience);

// The live processes that have `name=value` in their environment: a way to find all that descend
// from one command, whoever their parent is by now.
std::vector<pid_t> ProcessesWith(const std::string& name, const std::string& value);

// A name that no other test uses, in this process or another.
std::string UniqueName();

// A new folder, removed with all it holds.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  const std::string path_;
};

void WriteFile(const std::string& path, const std::string& text);
std::string ReadFile(const std::string& path);  // Empty if there is none.

}  // namespace ringmend::test
