#include "server/daemon/daemon.h"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "collectives/base/errors.h"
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
void ServeUntilDone(TrainerSlot& slot, Worker& worker) {
  const sigset_t signals = StopSignals();
  const Fd signalled(signalfd(-1, &signals, SFD_CLOEXEC));
  const timespec no_wait{};
  const absl::Duration limit = slot.settings().failure_timeout;
  absl::Duration deadline = absl::InfiniteDuration();
  absl::Duration unclaimed_deadline = absl::InfiniteDuration();
  absl::Duration sleep = kInterruptInterval;
  while (!slot.AwaitReleasedOrReadable(signalled.get(), sleep) && Uptime() < deadline) {
    if (const int signal = sigtimedwait(&signals, nullptr, &no_wait); signal > 0) {
      worker.AbortOnSignal(
          absl::StrCat("its daemon got ", signal == SIGINT ? "SIGINT" : "SIGTERM"));
      return;
    }
    const bool never_joined = !slot.joined().value_or(absl::OkStatus()).ok();
    if (slot.claimed()) {
      // A trainer learns of a failed job from its next call, and of a failed join at once.
      if (never_joined) deadline = std::min(deadline, Uptime() + limit);
      // From here on, only a signal or the trainer's going ends the daemon.
      if (slot.joined() == absl::OkStatus()) sleep = absl::InfiniteDuration();
    } else if (never_joined || Uptime() > unclaimed_deadline) {
      return;
    } else if (!worker.failure().ok()) {
      unclaimed_deadline = std::min(unclaimed_deadline, Uptime() + limit);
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
    RINGMEND_ASSIGN(local, LocalServer::Start(socket, slot));
  }
  CollectivesService& service = CollectivesService::Make(slot);
  const absl::StatusOr<std::unique_ptr<Worker>> worker =
      Worker::Start(settings, {service.service()});
  if (!worker.ok()) {
    slot.SetJoined(worker.status());
    if (slot.claimed()) slot.AwaitReleased(settings.failure_timeout);
    return worker.status();
  }
  (*worker)->SetTrainerPid(0);
  slot.SetWorker(worker->get());

  std::thread joining([&] { slot.SetJoined((*worker)->Join()); });
  ServeUntilDone(slot, **worker);
  joining.join();

  absl::Status result = slot.joined().value_or(absl::OkStatus());
  result.Update((*worker)->failure());
  (*worker)->Close(Worker::kWorld);
  service.Stop();
  local.reset();
  return result;
}

}  // namespace ringmend
