#include "collectives/nccl/watchdog.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/interrupt.h"

namespace ringmend {
namespace {

// A launch takes less than a sleep and a wake-up would add to it.
constexpr absl::Duration kSpin = absl::Microseconds(200);
constexpr absl::Duration kLongestNapIfAwaited = absl::Milliseconds(1);
constexpr absl::Duration kLongestNap = absl::Milliseconds(20);
// What a finished kernel sent may still be in this process, and an abort would drop it. NCCL's
// orderly way to free a communicator waits for the other ranks of the host, and cannot be aborted.
constexpr absl::Duration kLinger = absl::Seconds(1);
constexpr int kGracesForAbort = 3;
constexpr char kOverdue[] = "NCCL's abort has not returned";

using Lock = std::unique_lock<std::mutex>;

// Runs `work` with the lock let go.
template <typename Work>
auto Unlocked(Lock& lock, Work work) {
  lock.unlock();
  auto result = work();
  lock.lock();
  return result;
}

}  // namespace

// Guarded by the keeper's mutex, but for `comm`, which only its thread uses.
struct NcclWatchdog::Ward {
  bool active() const { return engaged || !flights.empty(); }
  void Wake() const {
    if (awaited) waiter->Wake();
  }

  Options options;
  Waiter* waiter = nullptr;  // Null after Release.
  void* comm = nullptr;

  Request request;
  bool in_progress = false;
  bool engaged = false;  // From Perform until Watch.
  bool awaited = false;
  bool in_callback = false;

  std::deque<Flight> flights;
  std::vector<Gpu::Handle> spare_events;
  uint64_t reached = 0;
  bool started = false;  // The stream has come to the first flight.
  absl::Duration since;  // When that flight started, or else became the first, or the last ended.

  absl::Status trouble;  // An error of NCCL's, while a verdict may yet explain it.
  absl::Duration trouble_ends;
  absl::Status failure;
  absl::Duration failed_at;
  bool doomed = false;
};

class NcclWatchdog::State {
 public:
  State(int own_rank, absl::Duration given_grace) : rank(own_rank), grace(given_grace) {}

  // The thread's whole life.
  void Run() {
    const absl::Status current = gpu->MakeCurrent();
    Lock lock(mutex);
    while (!stopping || !wards.empty()) {
      if (!current.ok()) Doom(current);
      // Enrol may add to them while the lock is let go.
      for (size_t index = 0; index < wards.size(); ++index) {  // NOLINT(modernize-loop-convert)
        Ward& ward = *wards[index];
        if (ward.doomed) continue;
        if (const absl::Status status = Tend(lock, ward); !status.ok()) Doom(status);
      }
      Dispose(lock);
      Nap(lock);
    }
  }

  void Stir() {
    stirred = Uptime();
    work.notify_one();
  }

  void Fail(Ward& ward, const absl::Status& cause) {
    if (!ward.failure.ok()) return;
    ward.failure = cause;
    ward.failed_at = Uptime();
    ward.Wake();
    Stir();
  }

  void Doom(const absl::Status& cause) {
    for (const auto& ward : wards) {
      Fail(*ward, cause);
      if (!std::exchange(ward->doomed, true) && !doomed_at) doomed_at = Uptime();
    }
    Stir();
  }

  // Sleeps in the ward's waiter. A wait that is not `timed` is bounded by the flights' timeouts.
  absl::Status Await(Lock& lock, Ward& ward, bool timed, absl::FunctionRef<bool()> ready) {
    const absl::Duration spin_ends = Uptime() + kSpin;
    absl::Status status;
    while (status.ok() && ward.failure.ok() && !ready()) {
      ward.awaited = Uptime() > spin_ends;
      if (ward.awaited) work.notify_one();
      status = Unlocked(lock, [&, sleeps = ward.awaited] {
        if (!timed) ward.waiter->Restart();
        if (sleeps) return ward.waiter->Sleep();
        std::this_thread::yield();
        return absl::OkStatus();
      });
    }
    ward.awaited = false;
    status.Update(ward.failure);
    return status;
  }

  // False if the abort is overdue. An interrupt does not end the wait: it may be the abort's cause,
  // and NCCL can write to the caller's tensors until the abort is over.
  bool AwaitAbort(Lock& lock) {
    while (doomed_at && Uptime() < *doomed_at + kGracesForAbort * grace) {
      changed.wait_for(lock, absl::ToChronoNanoseconds(kLongestNap));
    }
    if (!doomed_at) return true;
    gpu->LeakResources();
    if (!std::exchange(gave_up, true)) Log(rank, kOverdue);
    return false;
  }

  const int rank;
  const absl::Duration grace;
  const Nccl* nccl = nullptr;  // These two are set before the thread starts.
  Gpu* gpu = nullptr;

  std::mutex mutex;
  std::condition_variable work;     // For the thread.
  std::condition_variable changed;  // From the thread.
  std::thread thread;
  std::vector<std::shared_ptr<Ward>> wards;  // Only the thread removes any.
  absl::Duration stirred;
  std::optional<absl::Duration> doomed_at;  // Until those wards are gone.
  bool gave_up = false;
  bool stopping = false;

 private:
  // An error dooms all wards.
  absl::Status Tend(Lock& lock, Ward& ward) {
    if (!ward.active()) return absl::OkStatus();
    if (!ward.failure.ok() && Uptime() > ward.failed_at + grace) return ward.failure;
    if (ward.trouble.ok()) {
      ward.trouble = Advance(lock, ward);
      if (ward.trouble.ok()) return CheckTimeout(lock, ward);
      // A rank with an error of its own speaks first, and those that only miss a peer last.
      int graces = absl::IsUnknown(ward.trouble) ? 1 : 0;
      if (absl::IsUnavailable(ward.trouble)) graces = 2;
      ward.trouble_ends = Uptime() + graces * grace;
    }
    if (Uptime() < ward.trouble_ends) return absl::OkStatus();
    return absl::InternalError(ward.trouble.message());
  }

  absl::Status Advance(Lock& lock, Ward& ward) {
    if (ward.request && ward.failure.ok()) {
      const Request request = std::exchange(ward.request, nullptr);
      RINGMEND_TRY(Unlocked(lock, [&] { return request(*nccl, ward.comm); }));
    }
    const absl::StatusOr<bool> ended = FirstFlightEnded(lock, ward);
    RINGMEND_TRY(ended.status());
    // A request that arrives during the poll is not one that the poll speaks of.
    const bool launched = ward.in_progress && !ward.request;
    // After the event, because a kernel that fails also ends.
    absl::StatusOr<bool> idle = true;
    if (ward.comm != nullptr) idle = Unlocked(lock, [&] { return nccl->Poll(ward.comm); });
    RINGMEND_TRY(idle.status());
    if (*ended) ward.since = Uptime();  // It is not late, though a later launch keeps it here.
    if (!*idle) return absl::OkStatus();
    if (launched && std::exchange(ward.in_progress, false)) Progressed(ward);
    if (*ended) Land(ward);
    return absl::OkStatus();
  }

  absl::StatusOr<bool> FirstFlightEnded(Lock& lock, Ward& ward) {
    if (ward.flights.empty()) return false;
    const Flight& flight = ward.flights.front();
    if (!ward.started) {
      absl::StatusOr<bool> started = Unlocked(lock, [&] { return gpu->Happened(flight.start); });
      if (!started.ok() || !*started) return started;
      ward.started = true;
      ward.reached = flight.sequence;
      ward.since = Uptime();
    }
    return Unlocked(lock, [&] { return gpu->Happened(flight.end); });
  }

  void Land(Ward& ward) {
    ward.spare_events.push_back(std::move(ward.flights.front().start));
    ward.spare_events.push_back(std::move(ward.flights.front().end));
    ward.flights.pop_front();
    ward.started = false;
    ward.since = Uptime();
    Progressed(ward);
  }

  void Progressed(const Ward& ward) {
    stirred = Uptime();
    ward.Wake();
    changed.notify_all();
  }

  // A rank whose own stream is late waits longer, so that the others name it.
  absl::Status CheckTimeout(Lock& lock, Ward& ward) {
    if (ward.flights.empty()) return absl::OkStatus();
    const Flight& flight = ward.flights.front();
    const absl::Duration limit = ward.started ? flight.timeout : 2 * flight.timeout + grace;
    if (Uptime() < ward.since + limit) return absl::OkStatus();
    std::vector<int> ranks;
    if (!ward.started) {
      ranks = {rank};
    } else if (ward.options.late) {
      CallBack(lock, ward, [&] { ranks = ward.options.late(flight.sequence); });
    }
    const std::string whom = ranks.empty() ? "NCCL, though every rank has arrived"
                                           : absl::StrCat(NameRanks(ranks), " on the GPU");
    return Blaming(absl::DeadlineExceededError(
                       absl::StrCat("call ", flight.sequence, " timed out after ",
                                    absl::FormatDuration(limit), " waiting for ", whom)),
                   ranks);
  }

  void CallBack(Lock& lock, Ward& ward, absl::FunctionRef<void()> callback) {
    if (ward.waiter == nullptr) return;
    ward.in_callback = true;
    lock.unlock();
    callback();
    lock.lock();
    ward.in_callback = false;
    changed.notify_all();
  }

  // An abort waits for the whole device, so it must include every ward that has a kernel there.
  void Dispose(Lock& lock) {
    const bool quiet = std::ranges::none_of(wards, &Ward::active);
    std::vector<std::shared_ptr<Ward>> going;
    for (const auto& ward : wards) {
      const bool spent = quiet && !ward->failure.ok() && Uptime() > ward->since + kLinger;
      if (ward->doomed || spent) going.push_back(ward);
    }
    if (going.empty()) return;
    std::vector<void*> comms;
    for (const auto& ward : going) {
      if (ward->comm != nullptr) comms.push_back(ward->comm);
      if (!ward->doomed || !ward->options.on_failure) continue;
      CallBack(lock, *ward, [&, cause = ward->failure] { ward->options.on_failure(cause); });
    }
    lock.unlock();
    if (!comms.empty()) nccl->Abort(comms);
    lock.lock();
    for (const auto& ward : going) std::erase(wards, ward);
    if (std::ranges::none_of(wards, &Ward::doomed)) doomed_at.reset();
    stirred = Uptime();
    changed.notify_all();
  }

  // Looks again sooner, the more recently something happened.
  void Nap(Lock& lock) {
    const absl::Duration calm = Uptime() - stirred;
    if (calm < kSpin) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
      return;
    }
    absl::Duration longest =
        (stopping && wards.empty()) || doomed_at ? absl::ZeroDuration() : absl::Hours(1);
    for (const auto& ward : wards) {
      if (ward->active() || !ward->failure.ok())
        longest = std::min({longest, calm / 8, kLongestNap});
      if (ward->awaited) longest = std::min(longest, kLongestNapIfAwaited);
    }
    work.wait_for(lock, absl::ToChronoNanoseconds(longest));
  }
};

NcclWatchdog::NcclWatchdog(int rank, absl::Duration grace)
    : state_(std::make_shared<State>(rank, grace)) {}

NcclWatchdog::~NcclWatchdog() { Stop(); }

std::shared_ptr<NcclWatchdog::Ward> NcclWatchdog::Enrol(const Nccl& nccl, Gpu& gpu, Waiter& waiter,
                                                        Options options) {
  auto ward = std::make_shared<Ward>();
  ward->options = std::move(options);
  ward->waiter = &waiter;
  const Lock lock(state_->mutex);
  if (state_->stopping) {
    ward->failure = absl::CancelledError("the group is closed");
    return ward;
  }
  if (!state_->thread.joinable()) {
    state_->nccl = &nccl;
    state_->gpu = &gpu;
    state_->thread = std::thread([state = state_] { state->Run(); });
  }
  return state_->wards.emplace_back(ward);
}

void NcclWatchdog::Release(Ward& ward) {
  Lock lock(state_->mutex);
  state_->changed.wait(lock, [&] { return !ward.in_callback; });
  ward.waiter = nullptr;
  state_->Fail(ward, absl::CancelledError("a group was closed while its GPU calls were pending"));
}

absl::Status NcclWatchdog::Perform(Ward& ward, Request request) {
  Lock lock(state_->mutex);
  RINGMEND_TRY(ward.failure);
  ward.request = std::move(request);
  ward.in_progress = ward.engaged = true;
  state_->Stir();
  return state_->Await(lock, ward, /*timed=*/true, [&] { return !ward.in_progress; });
}

void NcclWatchdog::Watch(Ward& ward, std::optional<Flight> flight) {
  const Lock lock(state_->mutex);
  ward.engaged = false;
  if (!flight) return;
  if (ward.flights.empty()) ward.since = Uptime();
  ward.flights.push_back(*std::move(flight));
  state_->Stir();
}

absl::Status NcclWatchdog::CheckErrors(Ward& ward) {
  if (const Lock lock(state_->mutex); ward.flights.empty()) return absl::OkStatus();
  absl::Status status = Perform(ward, [](const Nccl&, void*&) { return absl::OkStatus(); });
  Watch(ward, std::nullopt);
  return status;
}

absl::Status NcclWatchdog::AwaitFlights(Ward& ward, size_t most) {
  Lock lock(state_->mutex);
  return state_->Await(lock, ward, /*timed=*/false, [&] { return ward.flights.size() <= most; });
}

Gpu::Handle NcclWatchdog::SpareEvent(Ward& ward) {
  const Lock lock(state_->mutex);
  if (ward.spare_events.empty()) return nullptr;
  Gpu::Handle event = std::move(ward.spare_events.back());
  ward.spare_events.pop_back();
  return event;
}

void NcclWatchdog::Abort(const absl::Status& cause) {
  const Lock lock(state_->mutex);
  state_->Doom(cause);
}

absl::Status NcclWatchdog::AwaitAbort() {
  Lock lock(state_->mutex);
  return state_->AwaitAbort(lock) ? absl::OkStatus() : absl::InternalError(kOverdue);
}

void NcclWatchdog::FailGroup(uint64_t group, const absl::Status& cause) {
  const Lock lock(state_->mutex);
  for (const auto& ward : state_->wards) {
    if (ward->options.group == group) state_->Fail(*ward, cause);
  }
}

void NcclWatchdog::Drain(std::optional<uint64_t> group) {
  const auto flying = [group](const std::shared_ptr<Ward>& ward) {
    return !ward->doomed && !ward->flights.empty() && (!group || ward->options.group == *group);
  };
  Lock lock(state_->mutex);
  while (std::ranges::any_of(state_->wards, flying)) {
    state_->changed.wait_for(lock, absl::ToChronoNanoseconds(kLongestNap));
    if (Unlocked(lock, InterruptRequested)) state_->Doom(Interrupted());
  }
  // The other ranks must hear of a failure before they hear that this one has finished.
  state_->AwaitAbort(lock);
}

void NcclWatchdog::Stop() {
  Lock lock(state_->mutex);
  if (std::exchange(state_->stopping, true) || !state_->thread.joinable()) return;
  const auto fresh = [](const std::shared_ptr<Ward>& ward) {
    return !ward->doomed && Uptime() < ward->since + kLinger;
  };
  while (std::ranges::any_of(state_->wards, fresh) && !Unlocked(lock, InterruptRequested)) {
    state_->changed.wait_for(lock, absl::ToChronoNanoseconds(kLongestNap));
  }
  state_->Doom(absl::CancelledError("the group is closed"));
  if (!state_->AwaitAbort(lock)) return state_->thread.detach();
  lock.unlock();
  state_->thread.join();
}

std::optional<uint64_t> NcclWatchdog::Reached(uint64_t name) const {
  const Lock lock(state_->mutex);
  for (const auto& ward : state_->wards) {
    if (ward->options.name == name) return ward->reached;
  }
  return std::nullopt;
}

}  // namespace ringmend
