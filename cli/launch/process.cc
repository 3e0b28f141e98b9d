#include "cli/launch/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"

namespace ringmend {
namespace {

// A process in uninterruptible sleep, on a dead network disk say, outlasts even SIGKILL.
constexpr absl::Duration kKillTimeout = absl::Seconds(10);

std::vector<char*> Pointers(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Runs between fork and exec, so it must not allocate. It returns only on failure, with errno set.
void ExecChild(const SpawnOptions& options, pid_t parent, char** argv, char** envp) {
  if (setpgid(0, 0) != 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) return;
  // An ignored SIGHUP is inherited on purpose: that is how nohup works.
  for (int signal : {SIGINT, SIGQUIT, SIGTERM, SIGPIPE}) std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  const int input = options.input >= 0 ? options.input : open("/dev/null", O_RDONLY | O_CLOEXEC);
  if (input < 0) return;
  if (dup2(input, 0) < 0 || dup2(options.output, 1) < 0 || dup2(options.error, 2) < 0) return;
  execvpe(argv[0], argv, envp);
}

pid_t ParentOf(const std::filesystem::path& process) {
  // "PID (NAME) STATE PARENT ...", where NAME may hold any character.
  std::string stat;
  std::getline(std::ifstream(process / "stat"), stat, '\0');
  char state = 0;
  pid_t parent = -1;
  std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
  return parent;
}

}  // namespace

Environment OwnEnvironment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> variable =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    environment.insert(variable);
  }
  return environment;
}

absl::StatusOr<pid_t> Spawn(const SpawnOptions& options) {
  std::vector<std::string> variables;
  variables.reserve(options.environment.size());
  for (const auto& [name, value] : options.environment) {
    variables.push_back(absl::StrCat(name, "=", value));
  }
  std::vector<char*> argv = Pointers(options.command);
  std::vector<char*> envp = Pointers(variables);
  const std::string what = absl::StrCat("cannot run '", options.command[0], "'");

  // A successful exec closes this pipe, and a failed one sends errno through it.
  int report[2];
  if (pipe2(report, O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, what);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) {
    ExecChild(options, parent, argv.data(), envp.data());
    const int cause = errno;
    _exit(write(report[1], &cause, sizeof cause) < 0 ? 1 : 127);
  }
  int cause = child < 0 ? errno : 0;
  close(report[1]);
  if (TEMP_FAILURE_RETRY(read(report[0], &cause, sizeof cause)) > 0) waitpid(child, nullptr, 0);
  close(report[0]);
  if (cause != 0) return absl::ErrnoToStatus(cause, what);
  return child;
}

std::vector<pid_t> ChildrenOf(pid_t parent) {
  std::vector<pid_t> children;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", error)) {
    pid_t pid = 0;
    if (absl::SimpleAtoi(entry.path().filename().string(), &pid) && ParentOf(entry) == parent) {
      children.push_back(pid);
    }
  }
  return children;
}

void KillChildren() {
  const absl::Time deadline = absl::Now() + kKillTimeout;
  while (absl::Now() < deadline) {
    const pid_t reaped = waitpid(-1, nullptr, WNOHANG);
    if (reaped < 0) return;
    if (reaped > 0) continue;
    // A child's pid is not reused until we reap it, so these signals cannot hit another process.
    const std::vector<pid_t> children = ChildrenOf(getpid());
    // Stopping all first keeps one from reporting the death of another.
    for (pid_t child : children) kill(child, SIGSTOP);
    for (pid_t child : children) kill(child, SIGKILL);
    absl::SleepFor(absl::Milliseconds(2));
  }
}

int ExitCodeOf(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

std::string DescribeExit(int wait_status) {
  if (WIFSIGNALED(wait_status)) return "was killed by " + SignalName(WTERMSIG(wait_status));
  return absl::StrCat("exited with code ", WEXITSTATUS(wait_status));
}

int PendingStopSignal() {
  sigset_t pending;
  sigpending(&pending);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGCHLD}) {
    if (sigismember(&pending, signal) == 1) return signal;
  }
  return 0;
}

std::string SignalName(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? absl::StrCat("SIG", name) : absl::StrCat("signal ", signal);
}

}  // namespace ringmend
