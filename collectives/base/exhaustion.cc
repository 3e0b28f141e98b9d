#include "collectives/base/exhaustion.h"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <new>
#include <string_view>
#include <utility>

namespace ringmend {
namespace {

// It is never written, so it takes address space but no pages.
constexpr size_t kReserveBytes = size_t{2} << 20;

std::mutex reserve_mutex;
std::atomic<void*> reserve = nullptr;
uint64_t releases = 0;
std::new_handler previous_handler = nullptr;

// Whether the reserve has been freed since this thread last asked. Several threads may fail at
// once, and each of them gets to try again.
bool ReleaseReserve() {
  const std::lock_guard lock(reserve_mutex);
  if (void* memory = reserve.exchange(nullptr)) {
    std::free(memory);
    ++releases;
  }
  thread_local uint64_t seen = 0;
  return std::exchange(seen, releases) != releases;
}

void OnAllocationFailure() {
  if (ReleaseReserve()) return;
  if (previous_handler == nullptr) throw std::bad_alloc();
  previous_handler();
}

// Made before it is needed, since making a status allocates. Copying one does not.
const absl::Status* const kOutOfMemory =
    new absl::Status(absl::ResourceExhaustedError("it is out of memory"));

// errno is still as the call that failed has set it, though it may also be that of an earlier call.
void OnFatalSignal(int signal) {
  std::string_view line;
  if (errno == ENOMEM) {
    line = "ringmend: this process is aborting, and its last error was: out of memory\n";
  } else if (errno == EMFILE || errno == ENFILE) {
    line = "ringmend: this process is aborting, and its last error was: too many open files\n";
  }
  pollfd output{.fd = STDERR_FILENO, .events = POLLOUT};
  if (!line.empty() && poll(&output, 1, 0) == 1) {
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
  }
  raise(signal);  // The handler has been reset, so this ends the process.
}

}  // namespace

absl::Status EnsureMemoryReserve() {
  if (reserve.load(std::memory_order_relaxed) != nullptr) return absl::OkStatus();
  static std::once_flag installed;
  std::call_once(installed, [] { previous_handler = std::set_new_handler(OnAllocationFailure); });
  const std::lock_guard lock(reserve_mutex);
  if (reserve == nullptr) reserve = std::malloc(kReserveBytes);
  return reserve != nullptr ? absl::OkStatus() : *kOutOfMemory;
}

void ExplainAborts() {
  for (const int signal : {SIGABRT, SIGSEGV}) {
    struct sigaction action {};
    if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = OnFatalSignal;
    action.sa_flags = SA_RESETHAND;
    sigaction(signal, &action, nullptr);
  }
}

}  // namespace ringmend
