#include "cli/launch/supervisor.h"

#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cli/launch/job_events.h"
#include "cli/launch/relay.h"
#include "collectives/base/errors.h"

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
constexpr absl::Duration kRepeatTime = absl::Milliseconds(500);

// A one-shot timer. Setting it again can only make it earlier.
class Deadline {
 public:
  void SetIn(absl::Duration delay) { when_ = std::min(when_, absl::Now() + delay); }
  bool Expired() {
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
  void Terminate(int signal) {
    terminated |= running;
    Signal(frozen ? SIGKILL : signal);
  }

  pid_t pid = -1;
  bool running = false;
  bool frozen = false;
  absl::Duration frozen_at;
  bool terminated =
      false;  // The supervisor signalled it, so its exit status is not its own failure.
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
  absl::Duration trainer_ended = absl::InfiniteDuration();
  Deadline terminate_daemon;

  // Under on-failure=continue.
  Deadline terminate_trainer;
  bool awaits_replacement = false;  // Its trainer has failed, and has not been replaced.
  // For a replacement: how many had been admitted to this rank before it started.
  std::optional<int> admissions_before;
};

using Ranks = std::map<int, Rank>;  // Those of this node.

// What is wrong with a rank, judged by its processes alone.
std::optional<Failure> FaultOf(const Rank& processes, int rank) {
  const Child& trainer = processes.trainer;
  const Child& daemon = processes.daemon;
  // A trainer and its daemon make each other exit with an error. So a freeze or a signal, which
  // neither can cause in the other, is the better explanation.
  if (daemon.frozen) return Failure{rank, "its daemon froze", EXIT_FAILURE};
  if (trainer.frozen) return Failure{rank, "its trainer froze", EXIT_FAILURE};
  const bool trainer_failed = !trainer.terminated && trainer.wait_status != 0;
  const bool daemon_failed = !daemon.terminated && daemon.wait_status != 0;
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
      : job_(job), parent_(parent), events_(job.event_listener()) {}

  [[noreturn]] void Run();

 private:
  absl::Status StartRank(int rank);
  absl::Status Start(Child& child, SpawnOptions options, const std::string& prefix,
                     bool prefix_stdout);

  void Step(absl::Duration limit);
  bool StepUntil(absl::Duration limit, absl::FunctionRef<bool()> done);
  void Reap();
  void OnSignal(int signal);
  void OnTrainerEnded(int rank);
  void OnDaemonEnded(int rank);
  void OnTick();
  void Fail(const Failure& failure);
  void StopTrainers(int signal);
  void EndRemainingProcesses();

  // Under on-failure=continue, a rank's failure is the job's only if the job never went on without
  // it.
  bool Continues() const { return job_.settings().on_failure == OnFailure::kContinue; }
  void ManageReplacements();
  void Replace(int rank);
  bool IsMember(int rank) const;
  bool JobIsRunning() const;
  bool MayReplace() const;

  std::vector<int> RunningTrainers() const;
  void AwaitRelay();
  int ReportResult(const Ranks& ranks);
  int ReportFailure(const Failure& failure);

  const Job& job_;
  const pid_t parent_;
  Ranks ranks_;
  std::optional<Failure> first_failure_;
  std::vector<Failure> losses_;  // Under on-failure=continue: of members, oldest first.
  int respawned_ = 0;
  Deadline terminate_replacements_;
  int stop_signal_ = 0;  // The user's, if it came before any failure.
  bool asked_to_stop_ = false;
  std::optional<absl::Time> first_interrupt_;
  Deadline stop_trainers_;
  Deadline kill_trainers_;
  JobEvents events_;
  Relay relay_;
};

void Supervisor::Run() {
  // Without a token from the user, the job has a random one, and `ringmend status` is refused.
  if (!job_.settings().token.empty()) {
    relay_.Print("to see how the job is doing: ringmend status " + job_.settings().listen);
  }
  absl::Status started;
  for (int i = 0; i < job_.options().ranks && started.ok(); ++i) {
    started = StartRank(job_.first_rank() + i);
  }
  int exit_code = 0;
  if (started.ok()) {
    const auto awaits_replacement = [](const Ranks::value_type& rank) {
      return rank.second.awaits_replacement;
    };
    while (!RunningTrainers().empty() ||
           (MayReplace() && std::ranges::any_of(ranks_, awaits_replacement))) {
      Step(kTick);
    }
    const Ranks at_the_end = ranks_;
    EndRemainingProcesses();
    relay_.Drain();
    AwaitRelay();
    exit_code = ReportResult(at_the_end);
  } else {
    KillChildren();
    ranks_.clear();
    relay_.Drain();
    relay_.Print(started.message());
    exit_code = absl::IsNotFound(started) ? 127 : 126;  // As a shell does.
  }
  AwaitRelay();
  // The relay's thread may be stuck in a write, so nothing is destroyed.
  _exit(exit_code);
}

// Waits for whoever reads our output, as any program does, but not for long once asked to stop.
void Supervisor::AwaitRelay() {
  Deadline give_up;
  while (!relay_.idle() && !give_up.Expired()) {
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
  RINGMEND_ASSIGN(const int output, relay_.Open(STDOUT_FILENO, prefix_stdout ? prefix : ""));
  const absl::Cleanup close_output = [&] { close(output); };
  RINGMEND_ASSIGN(const int error, relay_.Open(STDERR_FILENO, prefix));
  const absl::Cleanup close_error = [&] { close(error); };

  options.output = output;
  options.error = error;
  const absl::StatusOr<pid_t> pid = Spawn(options);
  if (pid.ok()) child = {.pid = *pid, .running = true};
  return pid.status();
}

void Supervisor::Step(absl::Duration limit) {
  const sigset_t signals = SupervisedSignals();
  const timespec timeout = absl::ToTimespec(limit);
  const int signal = sigtimedwait(&signals, nullptr, &timeout);
  if (getppid() != parent_) {
    KillChildren();
    _exit(EXIT_FAILURE);
  }
  if (signal > 0 && signal != SIGCHLD) OnSignal(signal);
  Reap();
  events_.Poll();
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
        child.frozen_at = Uptime();
        continue;
      }
      child.running = false;
      child.wait_status = status;
      events_.Poll();  // It has sent all of its events by now.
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
  if (!first_failure_ && stop_signal_ == 0) stop_signal_ = signal;
  asked_to_stop_ = true;
  if (signal == SIGINT && first_interrupt_) {
    if (absl::Now() > *first_interrupt_ + kRepeatTime) kill_trainers_.SetIn(absl::ZeroDuration());
    return;
  }
  if (signal == SIGINT) first_interrupt_ = absl::Now();
  StopTrainers(signal);
}

// What a trainer's end means for the job is decided here alone.
void Supervisor::OnTrainerEnded(int rank) {
  Rank& processes = ranks_[rank];
  // A daemon that no trainer attached to would wait for one, and keep the job waiting too.
  processes.terminate_daemon.SetIn(kLingerTime);
  processes.trainer_ended = Uptime();
  const Child& trainer = processes.trainer;
  if (trainer.wait_status == 0) return;
  if (Continues()) {
    processes.awaits_replacement = true;
    if (!IsMember(rank)) return;
    losses_.push_back(
        FaultOf(processes, rank).value_or(Failure{rank, "it was lost", EXIT_FAILURE}));
    return;
  }
  if (trainer.terminated) return;
  Fail({rank, "its trainer " + DescribeExit(trainer.wait_status), ExitCodeOf(trainer.wait_status)});
}

void Supervisor::OnDaemonEnded(int rank) {
  Rank& processes = ranks_[rank];
  const int status = processes.daemon.wait_status;
  if (status == 0 || processes.daemon.terminated || !processes.trainer.running) return;
  if (Continues()) return processes.terminate_trainer.SetIn(kStopTime);
  // Once some trainer has ended, a daemon's error may be only a consequence, which its own trainer
  // may handle.
  if (!WIFSIGNALED(status) && RunningTrainers().size() < ranks_.size()) return;
  Fail({rank, "its daemon " + DescribeExit(status), ExitCodeOf(status)});
}

void Supervisor::OnTick() {
  for (auto& [rank, processes] : ranks_) {
    if (processes.terminate_daemon.Expired()) processes.daemon.Terminate(SIGTERM);
    // The margin is for a daemon that was still starting when its trainer ended.
    if (respawned_ == 0 && events_.NamedSince(JobEvent::Kind::kAbsent, rank,
                                              processes.trainer_ended + 2 * kLingerTime)) {
      Fail({rank, "its trainer ended without joining the job", EXIT_FAILURE});
    }
  }
  if (Continues()) {
    ManageReplacements();
  } else if (const std::optional<int> culprit = events_.culprit();
             culprit && RunningTrainers() == std::vector{*culprit} &&
             ranks_[*culprit].trainer.frozen) {
    // Survivors may handle their error and exit 0, and a frozen trainer never exits.
    Fail(*FaultOf(ranks_[*culprit], *culprit));
    if (!ranks_[*culprit].trainer.terminated) stop_trainers_.SetIn(absl::ZeroDuration());
  }
  if (stop_trainers_.Expired()) StopTrainers(SIGTERM);
  if (kill_trainers_.Expired()) StopTrainers(SIGKILL);
}

void Supervisor::ManageReplacements() {
  for (auto& [rank, processes] : ranks_) {
    for (const Child* child : {&processes.trainer, &processes.daemon}) {
      if (child->frozen && events_.NamedSince(JobEvent::Kind::kBlamed, rank, child->frozen_at))
        child->Signal(SIGKILL);
    }
    if (processes.terminate_trainer.Expired()) processes.trainer.Terminate(SIGKILL);
    // The old daemon holds the port until it has voted itself out.
    if (processes.awaits_replacement && !processes.daemon.running && MayReplace()) Replace(rank);
  }
  // A replacement that has no job left to join would wait for `join-timeout`.
  if (!JobIsRunning()) terminate_replacements_.SetIn(kLingerTime);
  if (terminate_replacements_.Expired() && !JobIsRunning()) {
    for (auto& [rank, processes] : ranks_) processes.trainer.Terminate(SIGKILL);
  }
}

void Supervisor::Replace(int rank) {
  const std::optional<Failure> fault = FaultOf(ranks_[rank], rank);
  relay_.Print(absl::StrCat("replacing rank ", rank, " (", ++respawned_, " of ",
                            job_.options().respawns, ")", fault ? ": " + fault->what : ""));
  const int admissions = events_.MembershipOf(rank).admissions;
  if (const absl::Status started = StartRank(rank); !started.ok()) {
    relay_.Print(started.message());
    ranks_[rank].trainer.terminated = true;
    ranks_[rank].daemon.Terminate(SIGKILL);
  }
  ranks_[rank].admissions_before = admissions;
}

// Whether the rank's latest trainer has been in the job.
bool Supervisor::IsMember(int rank) const {
  const std::optional<int> before = ranks_.at(rank).admissions_before;
  return !before || events_.MembershipOf(rank).admissions > *before;
}

// Of the ranks on other nodes, all that is known is that they end about when those here do.
bool Supervisor::JobIsRunning() const {
  bool elsewhere = job_.options().nodes > 1;
  for (const auto& [rank, processes] : ranks_) {
    if (processes.trainer.running && IsMember(rank)) return true;
    if (!processes.trainer.running && processes.trainer.wait_status == 0) elsewhere = false;
  }
  return elsewhere;
}

bool Supervisor::MayReplace() const {
  return respawned_ < job_.options().respawns && !asked_to_stop_ && !first_failure_ &&
         JobIsRunning();
}

void Supervisor::Fail(const Failure& failure) {
  if (first_failure_) return;
  first_failure_ = failure;
  if (stop_signal_ == 0) stop_trainers_.SetIn(kReportTime);
}

void Supervisor::StopTrainers(int signal) {
  const std::vector<int> running = RunningTrainers();
  if (running.empty()) return;
  relay_.Print(absl::StrCat("sending ", SignalName(signal), " to rank",
                            running.size() > 1 ? "s" : "", " ", absl::StrJoin(running, ", ")));
  for (const int rank : running) {
    // A trainer may answer the user's request with an error of its own, and that counts.
    Child& trainer = ranks_[rank].trainer;
    stop_signal_ != 0 && !trainer.frozen ? trainer.Signal(signal) : trainer.Terminate(signal);
  }
  if (signal != SIGKILL) kill_trainers_.SetIn(kStopTime);
}

// All trainers have ended, so the daemons can go. Other processes, such as a `tee`, may have work
// to finish.
void Supervisor::EndRemainingProcesses() {
  // Daemons may still have notices to send to peers on other nodes.
  const auto ended = [](const Ranks::value_type& rank) { return !rank.second.daemon.running; };
  if (job_.options().nodes > 1) {
    StepUntil(kReportTime, [&] { return std::ranges::all_of(ranks_, ended); });
  }
  for (const auto& [rank, processes] : ranks_) processes.daemon.Signal(SIGSTOP);
  for (auto& [rank, processes] : ranks_) processes.daemon.Terminate(SIGKILL);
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

int Supervisor::ReportResult(const Ranks& ranks) {
  const auto succeeded = [this](const Ranks::value_type& rank) {
    const Child& trainer = rank.second.trainer;
    return (trainer.wait_status == 0 && !trainer.terminated) ||
           events_.MembershipOf(rank.first).removed;
  };
  if (std::ranges::all_of(ranks, succeeded)) {
    for (const Failure& loss : losses_) {
      relay_.Print(absl::StrCat("finished, though rank ", loss.rank, " was lost: ", loss.what));
    }
    return 0;
  }
  if (stop_signal_ != 0) {
    relay_.Print("stopped by " + SignalName(stop_signal_));
    return 128 + stop_signal_;
  }
  if (Continues() && !first_failure_) {
    // Of each rank's losses, only the last can be one that the job did not survive.
    std::map<int, size_t> last;
    for (size_t i = 0; i < losses_.size(); ++i) {
      if (!succeeded(*ranks.find(losses_[i].rank))) last[losses_[i].rank] = i;
    }
    if (last.empty()) return EXIT_FAILURE;
    const auto first =
        std::ranges::min_element(last, {}, [](const auto& loss) { return loss.second; });
    return ReportFailure(losses_[first->second]);
  }
  // Only a failure or a signal gets a trainer terminated, so there was a failure.
  Failure failure = *first_failure_;
  const int rank = events_.culprit().value_or(failure.rank);
  if (!ranks.contains(rank)) {
    failure.what = "it ran on another node";
  } else if (const std::optional<Failure> fault = FaultOf(ranks.at(rank), rank)) {
    failure = *fault;
  } else if (rank != failure.rank) {
    failure.what = ranks.at(rank).trainer.terminated ? "the others gave up waiting for it"
                                                     : "its trainer ended while others needed it";
  }
  return ReportFailure({rank, failure.what, failure.exit_code});
}

int Supervisor::ReportFailure(const Failure& failure) {
  relay_.Print(absl::StrCat("rank ", failure.rank, " failed first: ", failure.what));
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
