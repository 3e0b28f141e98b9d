#include "cli/launch/supervisor.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cli/launch/job_events.h"
#include "cli/launch/relay.h"

namespace ringmend {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);
// After a failure, for the survivors to meet their own error, report it and exit.
constexpr absl::Duration kReportTime = absl::Seconds(5);
// Between a signal that asks trainers to stop and SIGKILL: time to write a checkpoint.
constexpr absl::Duration kStopTime = absl::Seconds(30);
// For a daemon, or a child of a trainer, to notice by itself that the trainer has gone.
constexpr absl::Duration kLingerTime = absl::Seconds(1);
// Tools such as timeout(1) deliver one interrupt twice, to the process and then to its group.
constexpr absl::Duration kEchoTime = absl::Milliseconds(500);

// A moment that comes once.
class Alarm {
 public:
  void SetIn(absl::Duration delay) { when_ = std::min(when_, absl::Now() + delay); }
  bool Rings() {
    if (absl::Now() < when_) return false;
    when_ = absl::InfiniteFuture();
    return true;
  }

 private:
  absl::Time when_ = absl::InfiniteFuture();
};

struct Child {
  // Reaches the child's own children too. Once it is reaped, its id may be someone else's.
  void Signal(int signal) const {
    if (running) kill(-pid, signal);
  }
  void Dismiss(int signal) {
    dismissed |= running;
    Signal(frozen ? SIGKILL : signal);
  }

  pid_t pid = -1;
  bool running = false;
  bool frozen = false;
  absl::Time frozen_at;
  bool dismissed = false;  // We ended it, so how it ended says nothing about it.
  int wait_status = 0;
};

struct Failure {
  int rank;
  std::string what;
  int exit_code;
};

struct Rank {
  Child trainer;
  Child daemon;
  absl::Time trainer_ended = absl::InfiniteFuture();
  Alarm dismiss_daemon;

  // Under on-failure=continue.
  Alarm dismiss_trainer;
  bool vacant = false;  // Its trainer has failed, and has not been replaced.
  // For a replacement: how many had been admitted to this rank before it started.
  std::optional<int> admissions_before;
};

using Ranks = std::map<int, Rank>;  // Those of this node.

// What is wrong with a rank, judged by its processes alone.
std::optional<Failure> FaultOf(const Rank& processes, int rank) {
  const Child& trainer = processes.trainer;
  const Child& daemon = processes.daemon;
  // A trainer fails when its daemon does, and the other way round, but that takes no signal.
  if (daemon.frozen) return Failure{rank, "its daemon froze", EXIT_FAILURE};
  if (trainer.frozen) return Failure{rank, "its trainer froze", EXIT_FAILURE};
  const bool trainer_failed = !trainer.dismissed && trainer.wait_status != 0;
  const bool daemon_failed = !daemon.dismissed && daemon.wait_status != 0;
  if (daemon_failed && WIFSIGNALED(daemon.wait_status)) {
    return Failure{rank, "its daemon " + DescribeExit(daemon.wait_status),
                   ExitCodeOf(daemon.wait_status)};
  }
  if (!trainer_failed) return std::nullopt;
  return Failure{rank, "its trainer " + DescribeExit(trainer.wait_status),
                 ExitCodeOf(trainer.wait_status)};
}

class Supervisor {
 public:
  Supervisor(const Job& job, pid_t parent)
      : job_(job),
        parent_(parent),
        relay_([this](absl::string_view text) { events_.Hear(text); }) {}

  [[noreturn]] void Run();

 private:
  absl::Status StartRank(int rank);
  absl::Status Start(Child& child, SpawnOptions options, const std::string& prefix,
                     bool prefix_stdout);

  void Step(absl::Duration patience);
  bool StepUntil(absl::Duration limit, absl::FunctionRef<bool()> done);
  void Reap();
  void OnSignal(int signal);
  void OnTrainerEnded(int rank);
  void OnDaemonEnded(int rank);
  void OnTick();
  void Fail(const Failure& failure);
  void StopTrainers(int signal);
  void EndLeftovers();

  // Under on-failure=continue, a rank's failure is the job's only if the job never went on without
  // it.
  bool Continues() const { return job_.settings().on_failure == OnFailure::kContinue; }
  void Mend();
  void Replace(int rank);
  bool IsMember(int rank) const;
  bool GoesOn() const;
  bool MayReplace() const;

  std::vector<int> RunningTrainers() const;
  void AwaitRelay();
  int Conclude(const Ranks& ranks);
  int Blame(const Failure& failure);

  const Job& job_;
  const pid_t parent_;
  Ranks ranks_;
  std::optional<Failure> first_seen_;
  std::vector<Failure> losses_;  // Under on-failure=continue: of members, oldest first.
  int respawned_ = 0;
  Alarm dismiss_replacements_;
  int stop_signal_ = 0;  // The user's, if it came before any failure.
  bool asked_to_stop_ = false;
  std::optional<absl::Time> first_interrupt_;
  Alarm stop_trainers_;
  Alarm kill_trainers_;
  JobEvents events_;
  Relay relay_;
};

void Supervisor::Run() {
  // A token that was drawn for the job is known to no one, so no one could ask.
  if (!job_.settings().token.empty()) {
    relay_.Say("to see how the job is doing: ringmend status " + job_.settings().listen);
  }
  absl::Status started;
  for (int i = 0; i < job_.options().ranks && started.ok(); ++i) {
    started = StartRank(job_.first_rank() + i);
  }
  int exit_code = 0;
  if (started.ok()) {
    const auto vacant = [](const Ranks::value_type& rank) { return rank.second.vacant; };
    while (!RunningTrainers().empty() || (MayReplace() && std::ranges::any_of(ranks_, vacant))) {
      Step(kTick);
    }
    const Ranks at_the_end = ranks_;
    EndLeftovers();
    // The workers' word on who failed may still be in a pipe.
    relay_.Drain();
    AwaitRelay();
    exit_code = Conclude(at_the_end);
  } else {
    KillChildren();
    ranks_.clear();
    relay_.Drain();
    relay_.Say(started.message());
    exit_code = absl::IsNotFound(started) ? 127 : 126;  // As a shell does.
  }
  AwaitRelay();
  // The relay's thread may be stuck in a write, so nothing is destroyed.
  _exit(exit_code);
}

// Waits for whoever reads our output, as any program does, but not for long once asked to stop.
void Supervisor::AwaitRelay() {
  Alarm give_up;
  while (!relay_.idle() && !give_up.Rings()) {
    if (asked_to_stop_) give_up.SetIn(kLingerTime);
    Step(absl::Milliseconds(1));
  }
}

absl::Status Supervisor::StartRank(int rank) {
  Rank& processes = ranks_[rank] = {};
  if (!job_.options().embedded) {
    absl::Status status = Start(processes.daemon, job_.Daemon(rank),
                                absl::StrCat("[", rank, " daemon] "), /*prefix_stdout=*/true);
    if (!status.ok()) return status;
  }
  SpawnOptions trainer = job_.Trainer(rank);
  if (rank == job_.first_rank()) trainer.input = STDIN_FILENO;
  return Start(processes.trainer, std::move(trainer), absl::StrCat("[", rank, "] "),
               job_.options().prefix_stdout);
}

absl::Status Supervisor::Start(Child& child, SpawnOptions options, const std::string& prefix,
                               bool prefix_stdout) {
  const absl::StatusOr<int> output = relay_.Open(STDOUT_FILENO, prefix_stdout ? prefix : "");
  if (!output.ok()) return output.status();
  const absl::Cleanup close_output = [&] { close(*output); };
  const absl::StatusOr<int> error = relay_.Open(STDERR_FILENO, prefix);
  if (!error.ok()) return error.status();
  const absl::Cleanup close_error = [&] { close(*error); };

  options.output = *output;
  options.error = *error;
  const absl::StatusOr<pid_t> pid = Spawn(options);
  if (pid.ok()) child = {.pid = *pid, .running = true};
  return pid.status();
}

void Supervisor::Step(absl::Duration patience) {
  const sigset_t signals = SupervisedSignals();
  const timespec limit = absl::ToTimespec(patience);
  const int signal = sigtimedwait(&signals, nullptr, &limit);
  if (getppid() != parent_) {
    KillChildren();
    _exit(EXIT_FAILURE);
  }
  if (signal > 0 && signal != SIGCHLD) OnSignal(signal);
  Reap();
  OnTick();
}

bool Supervisor::StepUntil(absl::Duration limit, absl::FunctionRef<bool()> done) {
  const absl::Time deadline = absl::Now() + limit;
  while (!done()) {
    if (absl::Now() >= deadline) return false;
    Step(kTick);
  }
  return true;
}

void Supervisor::Reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
    for (auto& [rank, processes] : ranks_) {
      const bool is_trainer = processes.trainer.pid == pid;
      Child& child = is_trainer ? processes.trainer : processes.daemon;
      if (child.pid != pid || !child.running) continue;
      if (WIFSTOPPED(status) || WIFCONTINUED(status)) {
        child.frozen = WIFSTOPPED(status);
        child.frozen_at = absl::Now();
        continue;
      }
      child.running = false;
      child.wait_status = status;
      is_trainer ? OnTrainerEnded(rank) : OnDaemonEnded(rank);
    }
  }
}

void Supervisor::OnSignal(int signal) {
  if (signal == SIGTSTP || signal == SIGCONT) {
    // SIGTSTP does not stop a process that has no terminal.
    for (const auto& [rank, processes] : ranks_) {
      processes.trainer.Signal(signal == SIGTSTP ? SIGSTOP : SIGCONT);
      processes.daemon.Signal(signal == SIGTSTP ? SIGSTOP : SIGCONT);
    }
    return;
  }
  if (signal == SIGUSR1 || signal == SIGUSR2) {
    for (const auto& [rank, processes] : ranks_) processes.trainer.Signal(signal);
    return;
  }
  if (!first_seen_ && stop_signal_ == 0) stop_signal_ = signal;
  asked_to_stop_ = true;
  if (signal == SIGINT && first_interrupt_) {
    if (absl::Now() > *first_interrupt_ + kEchoTime) kill_trainers_.SetIn(absl::ZeroDuration());
    return;
  }
  if (signal == SIGINT) first_interrupt_ = absl::Now();
  StopTrainers(signal);
}

// What a trainer's end means for the job is decided here alone.
void Supervisor::OnTrainerEnded(int rank) {
  Rank& processes = ranks_[rank];
  // A daemon that no trainer attached to would wait for one, and keep the job waiting too.
  processes.dismiss_daemon.SetIn(kLingerTime);
  processes.trainer_ended = absl::Now();
  const Child& trainer = processes.trainer;
  if (trainer.wait_status == 0) return;
  if (Continues()) {
    processes.vacant = true;
    if (!IsMember(rank)) return;
    losses_.push_back(
        FaultOf(processes, rank).value_or(Failure{rank, "it was lost", EXIT_FAILURE}));
    return;
  }
  if (trainer.dismissed) return;
  Fail({rank, "its trainer " + DescribeExit(trainer.wait_status), ExitCodeOf(trainer.wait_status)});
}

void Supervisor::OnDaemonEnded(int rank) {
  Rank& processes = ranks_[rank];
  const int status = processes.daemon.wait_status;
  if (status == 0 || processes.daemon.dismissed || !processes.trainer.running) return;
  if (Continues()) return processes.dismiss_trainer.SetIn(kStopTime);
  // Once a trainer has ended, a daemon's error may only echo that, and its trainer may not mind.
  if (!WIFSIGNALED(status) && RunningTrainers().size() < ranks_.size()) return;
  Fail({rank, "its daemon " + DescribeExit(status), ExitCodeOf(status)});
}

void Supervisor::OnTick() {
  for (auto& [rank, processes] : ranks_) {
    if (processes.dismiss_daemon.Rings()) processes.daemon.Dismiss(SIGTERM);
    if (respawned_ == 0 && events_.AwaitedSince(rank, processes.trainer_ended)) {
      Fail({rank, "its trainer ended without joining the job", EXIT_FAILURE});
    }
  }
  if (Continues()) {
    Mend();
  } else if (const std::optional<int> culprit = events_.culprit();
             culprit && RunningTrainers() == std::vector{*culprit} &&
             ranks_[*culprit].trainer.frozen) {
    // Survivors may handle their error and exit 0, and a frozen trainer never exits.
    Fail(*FaultOf(ranks_[*culprit], *culprit));
    if (!ranks_[*culprit].trainer.dismissed) stop_trainers_.SetIn(absl::ZeroDuration());
  }
  if (stop_trainers_.Rings()) StopTrainers(SIGTERM);
  if (kill_trainers_.Rings()) StopTrainers(SIGKILL);
}

void Supervisor::Mend() {
  for (auto& [rank, processes] : ranks_) {
    for (const Child* child : {&processes.trainer, &processes.daemon}) {
      if (child->frozen && events_.BlamedSince(rank, child->frozen_at)) child->Signal(SIGKILL);
    }
    if (processes.dismiss_trainer.Rings()) processes.trainer.Dismiss(SIGKILL);
    // The old daemon holds the port until it has voted itself out.
    if (processes.vacant && !processes.daemon.running && MayReplace()) Replace(rank);
  }
  // A replacement that has no job left to join would wait for `join-timeout`.
  if (!GoesOn()) dismiss_replacements_.SetIn(kLingerTime);
  if (dismiss_replacements_.Rings() && !GoesOn()) {
    for (auto& [rank, processes] : ranks_) processes.trainer.Dismiss(SIGKILL);
  }
}

void Supervisor::Replace(int rank) {
  const std::optional<Failure> fault = FaultOf(ranks_[rank], rank);
  relay_.Say(absl::StrCat("replacing rank ", rank, " (", ++respawned_, " of ",
                          job_.options().respawns, ")", fault ? ": " + fault->what : ""));
  const int admissions = events_.StandingOf(rank).admissions;
  if (const absl::Status started = StartRank(rank); !started.ok()) {
    relay_.Say(started.message());
    ranks_[rank].trainer.dismissed = true;
    ranks_[rank].daemon.Dismiss(SIGKILL);
  }
  ranks_[rank].admissions_before = admissions;
}

// Whether the rank's latest trainer has been in the job.
bool Supervisor::IsMember(int rank) const {
  const std::optional<int> before = ranks_.at(rank).admissions_before;
  return !before || events_.StandingOf(rank).admissions > *before;
}

// Of the ranks on other nodes, all that is known is that they end about when those here do.
bool Supervisor::GoesOn() const {
  bool elsewhere = job_.options().nodes > 1;
  for (const auto& [rank, processes] : ranks_) {
    if (processes.trainer.running && IsMember(rank)) return true;
    if (!processes.trainer.running && processes.trainer.wait_status == 0) elsewhere = false;
  }
  return elsewhere;
}

bool Supervisor::MayReplace() const {
  return respawned_ < job_.options().respawns && !asked_to_stop_ && !first_seen_ && GoesOn();
}

void Supervisor::Fail(const Failure& failure) {
  if (first_seen_) return;
  first_seen_ = failure;
  if (stop_signal_ == 0) stop_trainers_.SetIn(kReportTime);
}

void Supervisor::StopTrainers(int signal) {
  const std::vector<int> running = RunningTrainers();
  if (running.empty()) return;
  relay_.Say(absl::StrCat("sending ", SignalName(signal), " to rank", running.size() > 1 ? "s" : "",
                          " ", absl::StrJoin(running, ", ")));
  for (const int rank : running) {
    // A trainer may answer the user's request with an error of its own, and that counts.
    Child& trainer = ranks_[rank].trainer;
    stop_signal_ != 0 && !trainer.frozen ? trainer.Signal(signal) : trainer.Dismiss(signal);
  }
  if (signal != SIGKILL) kill_trainers_.SetIn(kStopTime);
}

// Daemons have no one left to serve. Other processes, such as a `tee`, may have work to finish.
void Supervisor::EndLeftovers() {
  // Those with peers on other nodes may still have last words for them.
  const auto ended = [](const Ranks::value_type& rank) { return !rank.second.daemon.running; };
  if (job_.options().nodes > 1) {
    StepUntil(kReportTime, [&] { return std::ranges::all_of(ranks_, ended); });
  }
  for (const auto& [rank, processes] : ranks_) processes.daemon.Signal(SIGSTOP);
  for (auto& [rank, processes] : ranks_) processes.daemon.Dismiss(SIGKILL);
  const auto none_left = [] {
    siginfo_t ignored;
    return waitid(P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT) != 0;
  };
  if (StepUntil(kLingerTime, none_left)) return;
  for (const pid_t orphan : ChildrenOf(getpid())) kill(orphan, SIGTERM);
  if (!StepUntil(kLingerTime, none_left)) KillChildren();
}

std::vector<int> Supervisor::RunningTrainers() const {
  std::vector<int> running;
  for (const auto& [rank, processes] : ranks_) {
    if (processes.trainer.running) running.push_back(rank);
  }
  return running;
}

int Supervisor::Conclude(const Ranks& ranks) {
  const auto succeeded = [this](const Ranks::value_type& rank) {
    const Child& trainer = rank.second.trainer;
    return (trainer.wait_status == 0 && !trainer.dismissed) || events_.StandingOf(rank.first).out;
  };
  if (std::ranges::all_of(ranks, succeeded)) {
    for (const Failure& loss : losses_) {
      relay_.Say(absl::StrCat("finished, though rank ", loss.rank, " was lost: ", loss.what));
    }
    return 0;
  }
  if (stop_signal_ != 0) {
    relay_.Say("stopped by " + SignalName(stop_signal_));
    return 128 + stop_signal_;
  }
  if (Continues() && !first_seen_) {
    // Each rank's last loss is the one that the job did not get over.
    std::map<int, size_t> last;
    for (size_t i = 0; i < losses_.size(); ++i) {
      if (!succeeded(*ranks.find(losses_[i].rank))) last[losses_[i].rank] = i;
    }
    if (last.empty()) return EXIT_FAILURE;
    const auto first =
        std::ranges::min_element(last, {}, [](const auto& loss) { return loss.second; });
    return Blame(losses_[first->second]);
  }
  // Only a failure or a signal has a trainer dismissed, so there was a failure.
  Failure failure = *first_seen_;
  const int rank = events_.culprit().value_or(failure.rank);
  if (!ranks.contains(rank)) {
    failure.what = "it ran on another node";
  } else if (const std::optional<Failure> fault = FaultOf(ranks.at(rank), rank)) {
    failure = *fault;
  } else if (rank != failure.rank) {
    failure.what = ranks.at(rank).trainer.dismissed ? "the others gave up waiting for it"
                                                    : "its trainer ended while others needed it";
  }
  return Blame({rank, failure.what, failure.exit_code});
}

int Supervisor::Blame(const Failure& failure) {
  relay_.Say(absl::StrCat("rank ", failure.rank, " failed first: ", failure.what));
  return failure.exit_code;
}

}  // namespace

sigset_t SupervisedSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (int signal : {SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT}) {
    sigaddset(&signals, signal);
  }
  struct sigaction hangup {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // Unless under nohup.
  return signals;
}

void Supervise(const Job& job, pid_t parent) { Supervisor(job, parent).Run(); }

}  // namespace ringmend
