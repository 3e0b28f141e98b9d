#include "server/sigterm_handler.h"

#include <atomic>
#include <csignal>
#include <mutex>

namespace ringmend {
namespace {

std::atomic<int> signals = 0;
std::mutex mutex;  // Guards the two below.
int users = 0;
struct sigaction previous;

void HandleSigterm(int signal, siginfo_t* info, void* context) {
  ++signals;
  if ((previous.sa_flags & SA_SIGINFO) != 0) {
    previous.sa_sigaction(signal, info, context);
  } else if (previous.sa_handler != SIG_DFL && previous.sa_handler != SIG_IGN) {
    previous.sa_handler(signal);
  }
}

}  // namespace

SigtermHandler::SigtermHandler() : signals_before_(signals) {
  const std::lock_guard lock(mutex);
  if (users++ > 0) return;
  struct sigaction action {};
  action.sa_sigaction = HandleSigterm;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGTERM, nullptr, &previous);
  sigaction(SIGTERM, &action, nullptr);
}

SigtermHandler::~SigtermHandler() {
  const std::lock_guard lock(mutex);
  struct sigaction current {};
  sigaction(SIGTERM, nullptr, &current);
  if (--users == 0 && current.sa_sigaction == HandleSigterm) sigaction(SIGTERM, &previous, nullptr);
}

bool SigtermHandler::received() const { return signals > signals_before_; }

}  // namespace ringmend
