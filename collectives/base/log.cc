// Implements Log, from errors.h. Standard error may be a pipe that no one reads, or a file on a
// stalled disk, so another thread does the writing.
#include <poll.h>
#include <unistd.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "collectives/base/errors.h"
#include "collectives/base/resources.h"

namespace ringmend {
namespace {

// While standard error is blocked, lines beyond this are dropped.
constexpr size_t kMaxBacklogBytes = size_t{1} << 20;
constexpr std::chrono::seconds kLongestWait(1);

bool IsWritable() {
  pollfd fd{.fd = STDERR_FILENO, .events = POLLOUT};
  return poll(&fd, 1, 0) == 1;
}

void WriteAll(absl::string_view text) {
  while (!text.empty()) {
    pollfd fd{.fd = STDERR_FILENO, .events = POLLOUT};
    poll(&fd, 1, -1);
    const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
    if (written < 0 && errno != EINTR && errno != EAGAIN) return;
    if (written > 0) text.remove_prefix(written);
  }
}

class Writer {
 public:
  // Waits until the line is out, so that it is not lost if the process ends next, unless standard
  // error is blocked.
  void Add(const std::string& line) {
    std::unique_lock lock(mutex_);
    if (backlog_.size() > kMaxBacklogBytes) return;
    const auto start = [this] {
      std::thread([this] { Drain(); }).detach();
      return absl::OkStatus();
    };
    if (!draining_ && !CatchExhaustion(start).ok()) {
      if (IsWritable()) WriteAll(line);
      return;
    }
    draining_ = true;
    backlog_ += line;
    if (blocked_ || !IsWritable()) return;
    blocked_ = !drained_.wait_for(lock, kLongestWait, [this] { return !draining_; });
  }

 private:
  void Drain() {
    std::unique_lock lock(mutex_);
    while (!backlog_.empty()) {
      const std::string text = std::exchange(backlog_, "");
      lock.unlock();
      WriteAll(text);
      lock.lock();
    }
    draining_ = blocked_ = false;
    drained_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable drained_;
  std::string backlog_;
  bool draining_ = false;  // A thread is running Drain.
  bool blocked_ = false;   // A wait for that thread has timed out, so later lines do not wait.
};

// It is never destroyed, since its thread may still be blocked at exit. A forked child, which
// lacks that thread, gets a new one.
Writer& TheWriter() {
  static Writer* writer =
      (pthread_atfork(nullptr, nullptr, [] { writer = new Writer; }), new Writer);
  return *writer;
}

}  // namespace

void Log(int rank, absl::string_view text) {
  std::string line = rank < 0 ? "ringmend: " : absl::StrCat("ringmend[", rank, "]: ");
  for (const char& character : text) {
    const absl::string_view piece(&character, 1);
    line += absl::ascii_iscntrl(character) ? absl::CHexEscape(piece) : std::string(piece);
  }
  TheWriter().Add(line + "\n");
}

}  // namespace ringmend
