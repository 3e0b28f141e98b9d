#include "tests/support/process.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <sstream>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"

namespace ringmend::test {
namespace {

constexpr size_t kPrintedBytes = 8000;

int Occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

}  // namespace

bool Eventually(absl::FunctionRef<bool()> condition, absl::Duration limit) {
  const absl::Time deadline = absl::Now() + limit;
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(10));
  }
  return true;
}

std::string Program(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

Command operator+(Command front, const Command& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Process::Process(std::string name, const Command& command, const Environment& variables)
    : name_(std::move(name)), log_(memfd_create("log", MFD_CLOEXEC)) {
  fcntl(log_, F_SETFL, O_APPEND);
  Environment environment = variables;
  for (const auto& variable : OwnEnvironment()) {
    if (!absl::StartsWith(variable.first, "RINGMEND_")) environment.insert(variable);
  }
  const absl::StatusOr<pid_t> pid =
      Spawn({.command = command, .environment = environment, .output = log_, .error = log_});
  if (pid.ok()) {
    pid_ = *pid;
  } else {
    ADD_FAILURE() << pid.status();
    exit_code_ = 127;
  }
}

Process::~Process() {
  const std::string state = Running() ? "running" : absl::StrCat("exit code ", *exit_code_);
  if (testing::Test::HasFailure()) {
    const std::string output = Output();
    const size_t skipped = output.size() - std::min(output.size(), kPrintedBytes);
    std::cout << "---- " << name_ << " (" << state << ")\n" << output.substr(skipped) << std::flush;
  }
  if (pid_ > 0) {
    kill(-pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  close(log_);
}

std::string Process::Output() const { return ReadFile(absl::StrCat("/proc/self/fd/", log_)); }

bool Process::Running() {
  // It stays unreaped, so that its id still names its process group, and no one else's.
  siginfo_t end{};
  if (!exit_code_ && waitid(P_PID, pid_, &end, WEXITED | WNOHANG | WNOWAIT) == 0 &&
      end.si_pid == pid_) {
    exit_code_ = end.si_code == CLD_EXITED ? end.si_status : 128 + end.si_status;
  }
  return !exit_code_;
}

void Process::Signal(int signal) {
  if (Running()) kill(pid_, signal);
}

void Process::Kill() {
  Signal(SIGKILL);
  EXPECT_TRUE(Wait()) << name_ << " outlived SIGKILL";
}

void Process::Freeze() {
  Signal(SIGSTOP);
  siginfo_t change{};
  waitid(P_PID, pid_, &change, WSTOPPED | WEXITED | WNOWAIT);
  EXPECT_EQ(change.si_code, CLD_STOPPED) << name_ << " ended before it could be frozen";
}

void Process::Thaw() { Signal(SIGCONT); }

testing::AssertionResult Process::Prints(const std::string& text, int times) {
  const auto printed = [&] { return Occurrences(Output(), text) >= times; };
  Eventually([&] { return !Running() || printed(); });
  if (printed()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << name_ << (Running() ? " has not printed \"" : " ended without printing \"") << text
         << "\"" << (times > 1 ? absl::StrCat(" ", times, " times") : "");
}

testing::AssertionResult Process::NeverPrinted(const std::string& text) const {
  if (!absl::StrContains(Output(), text)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << name_ << " printed \"" << text << "\"";
}

std::optional<int> Process::Wait(absl::Duration limit) {
  Eventually([this] { return !Running(); }, limit);
  return exit_code_;
}

testing::AssertionResult Process::Exits(int code) {
  if (!Wait()) return testing::AssertionFailure() << name_ << " is still running";
  if (exit_code_ == code) return testing::AssertionSuccess();
  return testing::AssertionFailure() << name_ << " exited with " << *exit_code_ << ", not " << code;
}

testing::AssertionResult Succeeds(const Command& command, absl::Duration limit) {
  Process process(command[0], command);
  if (process.Wait(limit) == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << absl::StrJoin(command, " ") << " failed:\n"
                                     << process.Output();
}

std::vector<pid_t> ProcessesWith(const std::string& name, const std::string& value) {
  const std::string variable = name + "=" + value + '\0';
  std::vector<pid_t> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    pid_t pid = 0;
    if (absl::SimpleAtoi(entry.path().filename().string(), &pid) &&
        absl::StrContains(ReadFile(entry.path() / "environ"), variable)) {
      found.push_back(pid);
    }
  }
  return found;
}

std::string UniqueName() {
  std::random_device random;
  return absl::StrCat("ringmend-test-", absl::Hex(random()), absl::Hex(random()));
}

TempDir::TempDir() : path_(testing::TempDir() + UniqueName()) {
  std::filesystem::create_directory(path_);
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void WriteFile(const std::string& path, const std::string& text) {
  EXPECT_TRUE(std::ofstream(path) << text << std::flush) << "cannot write " << path;
}

std::string ReadFile(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

}  // namespace ringmend::test
