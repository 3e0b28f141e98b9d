#include "cli/launch/standbys.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "cli/launch/python_command.h"

namespace ringmend {
namespace {

// A standby answers an offer within milliseconds, unless it is in the middle of a late import.
constexpr absl::Duration kAcceptTime = absl::Seconds(10);
// After a replacement has joined, the ranks need the cores to recover.
constexpr absl::Duration kRecoveryTime = absl::Seconds(5);
constexpr absl::Duration kTimeAfterDeath = absl::Seconds(1);
constexpr int kMaxEarlyDeaths = 3;
constexpr absl::string_view kFieldEnd("\0", 1);

std::string OfferOf(int rank, const Environment& from, const Environment& to) {
  std::vector<std::string> fields = {"become", absl::StrCat(rank)};
  for (const auto& [name, value] : from) {
    if (!to.contains(name)) fields.push_back(name);
  }
  for (const auto& [name, value] : to) {
    if (!from.contains(name) || from.at(name) != value) {
      fields.push_back(absl::StrCat(name, "=", value));
    }
  }
  return absl::StrJoin(fields, kFieldEnd);
}

std::string ColdStartOf(int rank, absl::string_view reason) {
  return absl::StrCat("rank ", rank, " starts without a standby: ", reason);
}

}  // namespace

void Standbys::OnTick(int respawns, bool is_rank_joining) {
  standbys_.remove_if([this](Standby& standby) { return ReadAnswers(standby); });
  int missing = has_given_up_ ? 0 : std::min(job_.options().standbys, respawns);
  for (Standby& standby : standbys_) {
    if (standby.process.terminated) continue;
    if (standby.rank) {
      if (standby.accept_by.TakeIfDue()) Dismiss(standby, "it did not answer");
    } else if (missing-- > 0) {
      SendRecords(standby);
    } else {
      standby.process.Terminate(SIGKILL);
    }
  }
  if (is_rank_joining) next_start_ = Uptime() + kRecoveryTime;
  const auto has_record = [this](int rank) { return events_.import_records().contains(rank); };
  if (missing <= 0 || Uptime() < next_start_ || !std::ranges::all_of(job_.ranks(), has_record)) {
    return;
  }
  if (const absl::Status started = Start(); !started.ok()) GiveUp(std::string(started.message()));
}

absl::Status Standbys::Start() {
  SpawnOptions options = job_.Trainer(job_.ranks().front());
  const std::optional<PythonCommand> python = ParsePythonCommand(options.command);
  if (!python) return absl::FailedPreconditionError("the command is no Python script or module");
  options.command = python->interpreter;
  options.command.push_back(events_.import_records().at(job_.ranks().front()).program);
  options.command.insert(options.command.end(), python->program.begin(), python->program.end());

  // The first of each pair is this process's end.
  Fd ends[3][2];
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; ++stream) {
    int pair[2];
    const int result =
        stream == STDIN_FILENO
            ? socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair)
            : pipe2(pair, O_CLOEXEC);
    if (result != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
    ends[stream][0] = Fd(pair[0]);
    ends[stream][1] = Fd(pair[1]);
  }
  options.input = ends[STDIN_FILENO][1].get();
  options.output = ends[STDOUT_FILENO][1].get();
  options.error = ends[STDERR_FILENO][1].get();
  const absl::StatusOr<pid_t> pid = Spawn(options);
  if (!pid.ok()) return pid.status();

  Standby& standby = standbys_.emplace_back(std::move(ends[STDIN_FILENO][0]));
  standby.process = {.pid = *pid, .running = true};
  standby.environment = std::move(options.environment);
  standby.output = std::move(ends[STDOUT_FILENO][0]);
  standby.error = std::move(ends[STDERR_FILENO][0]);
  return absl::OkStatus();
}

void Standbys::SendRecords(Standby& standby) {
  if (standby.is_importing) return;
  for (const int rank : job_.ranks()) {
    const JobEvents::ImportRecord& record = events_.import_records().at(rank);
    if (std::exchange(standby.records_sent[rank], record.number) == record.number) continue;
    standby.channel.TrySend(absl::StrCat("record", kFieldEnd, rank), record.file.get());
    standby.is_importing = true;
  }
  if (standby.is_importing) standby.channel.TrySend("import");
}

bool Standbys::ReadAnswers(Standby& standby) {
  while (!standby.process.terminated) {
    const absl::StatusOr<std::optional<absl::string_view>> message = standby.channel.Poll();
    if (!message.ok() || !*message) break;
    absl::string_view answer = **message;
    if (answer == "accepted" && standby.rank) {
      const std::string prefix = absl::StrCat("[", *standby.rank, "] ");
      relay_.Print(absl::StrCat("the standby is now rank ", *standby.rank));
      relay_.Adopt(std::move(standby.output), STDOUT_FILENO,
                   job_.options().prefix_stdout ? prefix : "");
      relay_.Adopt(std::move(standby.error), STDERR_FILENO, prefix);
      return true;
    }
    if (answer == "ready") {
      standby.is_importing = false;
      early_deaths_ = 0;
      if (!std::exchange(standby.was_ready, true)) {
        relay_.Print(absl::StrCat("a standby is ready (process ", standby.process.pid, ")"));
      }
    } else if (absl::ConsumePrefix(&answer, absl::StrCat("unfit", kFieldEnd))) {
      Dismiss(standby, std::string(answer));
    }
  }
  return false;
}

void Standbys::Dismiss(Standby& standby, const std::string& reason) {
  standby.rank ? relay_.Print(ColdStartOf(*standby.rank, reason)) : GiveUp(reason);
  standby.process.Terminate(SIGKILL);
  standby.process.terminated = true;  // Also if it has ended already.
}

void Standbys::GiveUp(const std::string& reason) {
  if (!std::exchange(has_given_up_, true)) relay_.Print("keeping no standby: " + reason);
}

bool Standbys::OnChildChanged(pid_t pid, int wait_status) {
  const auto standby =
      std::ranges::find(standbys_, pid, [](const Standby& each) { return each.process.pid; });
  if (standby == standbys_.end()) return false;
  standby->process.frozen = WIFSTOPPED(wait_status);
  if (WIFSTOPPED(wait_status) || WIFCONTINUED(wait_status)) return false;
  standby->process.running = false;
  const bool has_accepted = ReadAnswers(*standby);
  if (!has_accepted && !standby->process.terminated) {
    const std::string reason = "it " + DescribeExit(wait_status);
    if (standby->rank || (!standby->was_ready && ++early_deaths_ >= kMaxEarlyDeaths)) {
      Dismiss(*standby, reason);
    }
    next_start_ = std::max(next_start_, Uptime() + kTimeAfterDeath);
  }
  const bool leaves_rank = standby->rank && !has_accepted;
  standbys_.erase(standby);
  return leaves_rank;
}

std::optional<pid_t> Standbys::Offer(int rank, const SpawnOptions& trainer) {
  for (Standby& standby : standbys_) {
    const ChildProcess& process = standby.process;
    if (standby.rank || !standby.was_ready || process.frozen || process.terminated) continue;
    standby.rank = rank;
    standby.accept_by.SetIn(kAcceptTime);
    standby.channel.TrySend(OfferOf(rank, standby.environment, trainer.environment), trainer.input);
    return process.pid;
  }
  if (!has_given_up_ && !events_.import_records().empty()) {
    relay_.Print(ColdStartOf(rank, "none is ready"));
  }
  return std::nullopt;
}

void Standbys::Signal(int signal) const {
  for (const Standby& standby : standbys_) standby.process.Signal(signal);
}

}  // namespace ringmend
