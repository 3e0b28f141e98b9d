#include "server/daemon/daemon.h"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

#include <algorithm>
#include <csignal>
#include <memory>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "collectives/base/fd.h"
#include "collectives/base/interrupt.h"
#include "collectives/base/waiter.h"
#include "server/daemon/collectives_service.h"
#include "server/daemon/local_server.h"
#include "server/daemon/trainer_slot.h"
#include "server/worker.h"

namespace ringmend {
namespace {

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  return signals;
}

// Returns when there is nothing left to serve.
void Attend(TrainerSlot& slot, Worker& worker) {
  const sigset_t signals = StopSignals();
  const Fd signalled(signalfd(-1, &signals, SFD_CLOEXEC));
  const timespec no_wait{};
  const absl::Duration patience = slot.settings().failure_timeout;
  absl::Duration deadline = absl::InfiniteDuration();
  absl::Duration unclaimed_deadline = absl::InfiniteDuration();
  absl::Duration nap = kInterruptInterval;
  while (!slot.Doze(signalled.get(), nap) && Uptime() < deadline) {
    if (const int signal = sigtimedwait(&signals, nullptr, &no_wait); signal > 0) {
      worker.Dismiss(absl::StrCat("its daemon got ", signal == SIGINT ? "SIGINT" : "SIGTERM"));
      return;
    }
    const bool never_joined = !slot.joined().value_or(absl::OkStatus()).ok();
    if (slot.claimed()) {
      // A trainer learns of a failed job from its next call, and of a failed join at once.
      if (never_joined) deadline = std::min(deadline, Uptime() + patience);
      // From here on, only a signal or the trainer's going ends the daemon.
      if (slot.joined() == absl::OkStatus()) nap = absl::InfiniteDuration();
    } else if (never_joined || Uptime() > unclaimed_deadline) {
      return;
    } else if (!worker.failure().ok()) {
      unclaimed_deadline = std::min(unclaimed_deadline, Uptime() + patience);
    }
  }
}

}  // namespace

absl::Status RunDaemon(const Settings& settings, const std::string& socket) {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // Debian's Abseil would otherwise trace every lock that gRPC takes.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Each of the trainer's shared buffers is an open file here.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }

  TrainerSlot slot(settings);
  std::unique_ptr<LocalServer> local;
  if (!socket.empty()) {
    auto started = LocalServer::Start(socket, slot);
    if (!started.ok()) return started.status();
    local = *std::move(started);
  }
  CollectivesService& plain = CollectivesService::Make(slot);
  const absl::StatusOr<std::unique_ptr<Worker>> worker = Worker::Start(settings, {plain.service()});
  if (!worker.ok()) {
    slot.SetJoined(worker.status());
    if (slot.claimed()) slot.AwaitVacated(settings.failure_timeout);
    return worker.status();
  }
  slot.SetWorker(worker->get());

  std::thread joining([&] { slot.SetJoined((*worker)->Join()); });
  Attend(slot, **worker);
  joining.join();

  absl::Status result = slot.joined().value_or(absl::OkStatus());
  result.Update((*worker)->failure());
  (*worker)->Close(Worker::kWorld);
  plain.Stop();
  local.reset();
  return result;
}

}  // namespace ringmend
