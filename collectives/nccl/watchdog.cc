#include "collectives/nccl/watchdog.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/interrupt.h"

namespace ringmend {
namespace {

// Spin this long before sleeping, because a launch takes less time than a sleep and a wake-up.
constexpr absl::Duration kSpin = absl::Microseconds(200);
constexpr absl::Duration kMaxPollIntervalIfAwaited = absl::Milliseconds(1);
constexpr absl::Duration kMaxPollInterval = absl::Milliseconds(20);
// How long a communicator is kept after its last kernel. Data that a finished kernel sent may still
// be buffered in this process, and an abort would drop it. NCCL's graceful destroy is no
// alternative: it waits for the host's other ranks, and cannot be aborted.
constexpr absl::Duration kLinger = absl::Seconds(1);
constexpr int kGracesForAbort = 3;
constexpr char kOverdue[] = "NCCL's abort has not returned";

using Lock = std::unique_lock<std::mutex>;

// Runs `work` with the lock released.
template <typename Work>
auto Unlocked(Lock& lock, Work work) {
  lock.unlock();
  const absl::Cleanup relock = [&] { lock.lock(); };
  return work();
}

}  // namespace

// Guarded by the watchdog's mutex, except for `comm`, which only the watchdog's thread uses.
struct NcclWatchdog::WatchedComm {
  bool active() const { return launching || !kernels.empty(); }
  void Wake() const {
    if (awaited) waiter->Wake();
  }

  Options options;
  Waiter* waiter = nullptr;  // Null after Release.
  void* comm = nullptr;

  Request request;
  bool in_progress = false;
  bool launching = false;  // True from Perform until Watch.
  bool awaited = false;
  bool in_callback = false;

  std::deque<Kernel> kernels;
  std::vector<Gpu::Handle> spare_events;
  uint64_t reached = 0;
  bool started = false;  // The stream has reached the first pending kernel.
  // When the first pending kernel started or, before that, became the first. If none is pending,
  // when the last one ended.
  absl::Duration since;

  // An error from NCCL. It is held back until `report_error_at`, since the failure detector may yet
  // report a lost worker as its cause.
  absl::Status nccl_error;
  absl::Duration report_error_at;
  absl::Status failure;
  absl::Duration failed_at;
  bool aborting = false;
};

class NcclWatchdog::State {
 public:
  State(int own_rank, absl::Duration given_grace) : rank(own_rank), grace(given_grace) {}

  // The thread's main loop.
  void Run() {
    const absl::Status current = gpu->MakeCurrent();
    Lock lock(mutex);
    while (!stopping || !comms.empty()) {
      if (!current.ok()) AbortAll(current);
      // Loop by index, because Register may append while the lock is released.
      for (size_t index = 0; index < comms.size(); ++index) {  // NOLINT(modernize-loop-convert)
        WatchedComm& watched = *comms[index];
        if (watched.aborting) continue;
        if (const absl::Status status = PollComm(lock, watched); !status.ok()) AbortAll(status);
      }
      FreeFailedComms(lock);
      SleepUntilNextPoll(lock);
    }
  }

  void WakeThread() {
    last_activity = Uptime();
    work.notify_one();
  }

  void Fail(WatchedComm& watched, const absl::Status& cause) {
    if (!watched.failure.ok()) return;
    watched.failure = cause;
    watched.failed_at = Uptime();
    watched.Wake();
    WakeThread();
  }

  void AbortAll(const absl::Status& cause) {
    for (const auto& watched : comms) {
      Fail(*watched, cause);
      if (!std::exchange(watched->aborting, true) && !abort_requested_at) {
        abort_requested_at = Uptime();
      }
    }
    WakeThread();
  }

  // Waits for `ready`, sleeping in the communicator's waiter. If `timed` is false, the waiter's
  // timeout does not apply, and the kernels' own timeouts bound the wait.
  absl::Status Await(Lock& lock, WatchedComm& watched, bool timed,
                     absl::FunctionRef<bool()> ready) {
    const absl::Duration spin_ends = Uptime() + kSpin;
    absl::Status status;
    while (status.ok() && watched.failure.ok() && !ready()) {
      watched.awaited = Uptime() > spin_ends;
      if (watched.awaited) work.notify_one();
      status = Unlocked(lock, [&, sleeps = watched.awaited] {
        if (!timed) watched.waiter->Restart();
        if (sleeps) return watched.waiter->Sleep();
        std::this_thread::yield();
        return absl::OkStatus();
      });
    }
    watched.awaited = false;
    status.Update(watched.failure);
    return status;
  }

  // Returns false if the abort is overdue. An interrupt does not end the wait: the interrupt may be
  // what caused the abort, and NCCL can write to the caller's tensors until the abort has finished.
  bool AwaitAbort(Lock& lock) {
    while (abort_requested_at && Uptime() < *abort_requested_at + kGracesForAbort * grace) {
      changed.wait_for(lock, absl::ToChronoNanoseconds(kMaxPollInterval));
    }
    if (!abort_requested_at) return true;
    gpu->LeakResources();
    if (!std::exchange(gave_up, true)) Log(rank, kOverdue);
    return false;
  }

  const int rank;
  const absl::Duration grace;
  const Nccl* nccl = nullptr;  // These two are set before the thread starts.
  Gpu* gpu = nullptr;

  std::mutex mutex;
  std::condition_variable work;     // Wakes the watchdog's thread.
  std::condition_variable changed;  // Notified by the watchdog's thread.
  std::thread thread;
  std::vector<std::shared_ptr<WatchedComm>> comms;  // Only the watchdog's thread removes entries.
  absl::Duration last_activity;
  std::optional<absl::Duration>
      abort_requested_at;  // Set until the aborted communicators have been freed.
  bool gave_up = false;
  bool stopping = false;

 private:
  // If this returns an error, all communicators are aborted.
  absl::Status PollComm(Lock& lock, WatchedComm& watched) {
    if (!watched.active()) return absl::OkStatus();
    if (!watched.failure.ok() && Uptime() > watched.failed_at + grace) return watched.failure;
    if (watched.nccl_error.ok()) {
      watched.nccl_error = Advance(lock, watched);
      if (watched.nccl_error.ok()) return CheckTimeout(lock, watched);
      // Stagger the reports, so that the job hears the root cause first: a rank with a local error
      // reports at once, and ranks that only lost a peer report last.
      int graces = absl::IsUnknown(watched.nccl_error) ? 1 : 0;
      if (absl::IsUnavailable(watched.nccl_error)) graces = 2;
      watched.report_error_at = Uptime() + graces * grace;
    }
    if (Uptime() < watched.report_error_at) return absl::OkStatus();
    return absl::InternalError(watched.nccl_error.message());
  }

  absl::Status Advance(Lock& lock, WatchedComm& watched) {
    if (watched.request && watched.failure.ok()) {
      const Request request = std::exchange(watched.request, nullptr);
      RINGMEND_TRY(Unlocked(lock, [&] { return request(*nccl, watched.comm); }));
    }
    const absl::StatusOr<bool> ended = FirstKernelEnded(lock, watched);
    RINGMEND_TRY(ended.status());
    // Read before the poll, whose result says nothing about a request that arrives during it.
    const bool launched = watched.in_progress && !watched.request;
    // Poll after querying the event: a kernel that fails also completes its event.
    absl::StatusOr<bool> idle = true;
    if (watched.comm != nullptr) idle = Unlocked(lock, [&] { return nccl->Poll(watched.comm); });
    RINGMEND_TRY(idle.status());
    // Reset the timeout: the kernel has ended, though it stays queued while a later launch is in
    // progress.
    if (*ended) watched.since = Uptime();
    if (!*idle) return absl::OkStatus();
    if (launched && std::exchange(watched.in_progress, false)) NotifyProgress(watched);
    if (*ended) RetireKernel(watched);
    return absl::OkStatus();
  }

  absl::StatusOr<bool> FirstKernelEnded(Lock& lock, WatchedComm& watched) {
    if (watched.kernels.empty()) return false;
    const Kernel& kernel = watched.kernels.front();
    if (!watched.started) {
      absl::StatusOr<bool> started = Unlocked(lock, [&] { return gpu->QueryEvent(kernel.start); });
      if (!started.ok() || !*started) return started;
      watched.started = true;
      watched.reached = kernel.sequence;
      watched.since = Uptime();
    }
    return Unlocked(lock, [&] { return gpu->QueryEvent(kernel.end); });
  }

  void RetireKernel(WatchedComm& watched) {
    watched.spare_events.push_back(std::move(watched.kernels.front().start));
    watched.spare_events.push_back(std::move(watched.kernels.front().end));
    watched.kernels.pop_front();
    watched.started = false;
    watched.since = Uptime();
    NotifyProgress(watched);
  }

  void NotifyProgress(const WatchedComm& watched) {
    last_activity = Uptime();
    watched.Wake();
    changed.notify_all();
  }

  // A rank whose own stream is late waits longer, so that the other ranks time out first and name
  // it.
  absl::Status CheckTimeout(Lock& lock, WatchedComm& watched) {
    if (watched.kernels.empty()) return absl::OkStatus();
    const Kernel& kernel = watched.kernels.front();
    const absl::Duration limit = watched.started ? kernel.timeout : 2 * kernel.timeout + grace;
    if (Uptime() < watched.since + limit) return absl::OkStatus();
    std::vector<int> ranks;
    if (!watched.started) {
      ranks = {rank};
    } else if (watched.options.late) {
      RunCallback(lock, watched, [&] { ranks = watched.options.late(kernel.sequence); });
    }
    const std::string whom = ranks.empty() ? "NCCL, though every rank has arrived"
                                           : absl::StrCat(NameRanks(ranks), " on the GPU");
    return Blaming(absl::DeadlineExceededError(
                       absl::StrCat("call ", kernel.sequence, " timed out after ",
                                    absl::FormatDuration(limit), " waiting for ", whom)),
                   ranks);
  }

  void RunCallback(Lock& lock, WatchedComm& watched, absl::FunctionRef<void()> callback) {
    if (watched.waiter == nullptr) return;
    watched.in_callback = true;
    Unlocked(lock, callback);
    watched.in_callback = false;
    changed.notify_all();
  }

  // An abort synchronizes the whole device, so it must include every communicator with a running
  // kernel. One that has failed but needs no abort is therefore freed only while all are idle.
  void FreeFailedComms(Lock& lock) {
    const bool all_idle = std::ranges::none_of(comms, &WatchedComm::active);
    std::vector<std::shared_ptr<WatchedComm>> to_free;
    for (const auto& watched : comms) {
      const bool expired =
          all_idle && !watched->failure.ok() && Uptime() > watched->since + kLinger;
      if (watched->aborting || expired) to_free.push_back(watched);
    }
    if (to_free.empty()) return;
    std::vector<void*> handles;
    for (const auto& watched : to_free) {
      if (watched->comm != nullptr) handles.push_back(watched->comm);
      if (!watched->aborting || !watched->options.on_failure) continue;
      RunCallback(lock, *watched,
                  [&, cause = watched->failure] { watched->options.on_failure(cause); });
    }
    if (!handles.empty()) Unlocked(lock, [&] { nccl->Abort(handles); });
    for (const auto& watched : to_free) std::erase(comms, watched);
    if (std::ranges::none_of(comms, &WatchedComm::aborting)) abort_requested_at.reset();
    last_activity = Uptime();
    changed.notify_all();
  }

  // Backs off: the longer nothing has happened, the longer the sleep.
  void SleepUntilNextPoll(Lock& lock) {
    const absl::Duration idle_time = Uptime() - last_activity;
    if (idle_time < kSpin) return Unlocked(lock, [] { std::this_thread::yield(); });
    absl::Duration longest =
        (stopping && comms.empty()) || abort_requested_at ? absl::ZeroDuration() : absl::Hours(1);
    for (const auto& watched : comms) {
      if (watched->active() || !watched->failure.ok()) {
        longest = std::min({longest, idle_time / 8, kMaxPollInterval});
      }
      if (watched->awaited) longest = std::min(longest, kMaxPollIntervalIfAwaited);
    }
    work.wait_for(lock, absl::ToChronoNanoseconds(longest));
  }
};

NcclWatchdog::NcclWatchdog(int rank, absl::Duration grace)
    : state_(std::make_shared<State>(rank, grace)) {}

NcclWatchdog::~NcclWatchdog() { Stop(); }

std::shared_ptr<NcclWatchdog::WatchedComm> NcclWatchdog::Register(const Nccl& nccl, Gpu& gpu,
                                                                  Waiter& waiter, Options options) {
  auto watched = std::make_shared<WatchedComm>();
  watched->options = std::move(options);
  watched->waiter = &waiter;
  const Lock lock(state_->mutex);
  if (state_->stopping) {
    watched->failure = absl::CancelledError("the group is closed");
    return watched;
  }
  if (!state_->thread.joinable()) {
    state_->nccl = &nccl;
    state_->gpu = &gpu;
    state_->thread = std::thread([state = state_] { state->Run(); });
  }
  return state_->comms.emplace_back(watched);
}

void NcclWatchdog::Release(WatchedComm& watched) {
  Lock lock(state_->mutex);
  state_->changed.wait(lock, [&] { return !watched.in_callback; });
  watched.waiter = nullptr;
  state_->Fail(watched,
               absl::CancelledError("a group was closed while its GPU calls were pending"));
}

absl::Status NcclWatchdog::Perform(WatchedComm& watched, Request request) {
  Lock lock(state_->mutex);
  RINGMEND_TRY(watched.failure);
  watched.request = std::move(request);
  watched.in_progress = watched.launching = true;
  state_->WakeThread();
  return state_->Await(lock, watched, /*timed=*/true, [&] { return !watched.in_progress; });
}

void NcclWatchdog::Watch(WatchedComm& watched, std::optional<Kernel> kernel) {
  const Lock lock(state_->mutex);
  watched.launching = false;
  if (!kernel) return;
  if (watched.kernels.empty()) watched.since = Uptime();
  watched.kernels.push_back(*std::move(kernel));
  state_->WakeThread();
}

absl::Status NcclWatchdog::CheckErrors(WatchedComm& watched) {
  if (const Lock lock(state_->mutex); watched.kernels.empty()) return absl::OkStatus();
  absl::Status status = Perform(watched, [](const Nccl&, void*&) { return absl::OkStatus(); });
  Watch(watched, std::nullopt);
  return status;
}

absl::Status NcclWatchdog::AwaitKernels(WatchedComm& watched, size_t most) {
  Lock lock(state_->mutex);
  return state_->Await(lock, watched, /*timed=*/false,
                       [&] { return watched.kernels.size() <= most; });
}

Gpu::Handle NcclWatchdog::SpareEvent(WatchedComm& watched) {
  const Lock lock(state_->mutex);
  if (watched.spare_events.empty()) return nullptr;
  Gpu::Handle event = std::move(watched.spare_events.back());
  watched.spare_events.pop_back();
  return event;
}

void NcclWatchdog::Abort(const absl::Status& cause) {
  const Lock lock(state_->mutex);
  state_->AbortAll(cause);
}

absl::Status NcclWatchdog::AwaitAbort() {
  Lock lock(state_->mutex);
  return state_->AwaitAbort(lock) ? absl::OkStatus() : absl::InternalError(kOverdue);
}

void NcclWatchdog::FailGroup(uint64_t group, const absl::Status& cause) {
  const Lock lock(state_->mutex);
  for (const auto& watched : state_->comms) {
    if (watched->options.group == group) state_->Fail(*watched, cause);
  }
}

void NcclWatchdog::Drain(std::optional<uint64_t> group) {
  const auto has_kernels = [group](const std::shared_ptr<WatchedComm>& watched) {
    return !watched->aborting && !watched->kernels.empty() &&
           (!group || watched->options.group == *group);
  };
  Lock lock(state_->mutex);
  while (std::ranges::any_of(state_->comms, has_kernels)) {
    state_->changed.wait_for(lock, absl::ToChronoNanoseconds(kMaxPollInterval));
    if (Unlocked(lock, InterruptRequested)) state_->AbortAll(Interrupted());
  }
  // The other ranks must learn of a failure before they learn that this rank has finished.
  state_->AwaitAbort(lock);
}

void NcclWatchdog::Stop() {
  Lock lock(state_->mutex);
  if (std::exchange(state_->stopping, true) || !state_->thread.joinable()) return;
  const auto lingering = [](const std::shared_ptr<WatchedComm>& watched) {
    return !watched->aborting && Uptime() < watched->since + kLinger;
  };
  while (std::ranges::any_of(state_->comms, lingering) && !Unlocked(lock, InterruptRequested)) {
    state_->changed.wait_for(lock, absl::ToChronoNanoseconds(kMaxPollInterval));
  }
  state_->AbortAll(absl::CancelledError("the group is closed"));
  if (!state_->AwaitAbort(lock)) return state_->thread.detach();
  lock.unlock();
  state_->thread.join();
}

std::optional<uint64_t> NcclWatchdog::Reached(uint64_t name) const {
  const Lock lock(state_->mutex);
  for (const auto& watched : state_->comms) {
    if (watched->options.name == name) return watched->reached;
  }
  return std::nullopt;
}

}  // namespace ringmend
