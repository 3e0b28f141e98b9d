#include "cli/launch/relay.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace ringmend {
namespace {

// An unfinished line waits for its end, so that ranks do not cut into each other's lines, but only
// this long, so that prompts and progress bars show.
constexpr absl::Duration kHoldTime = absl::Milliseconds(250);
constexpr size_t kHoldBytes = size_t{1} << 20;

// The default capacity of a pipe, so that one read empties it.
constexpr size_t kReadBytes = size_t{64} << 10;
// The last reads empty even a pipe that was enlarged, but do not follow a writer that never stops.
constexpr int kLastReads = 32;

bool SameFile(int first, int second) {
  struct stat a {};
  struct stat b {};
  return fstat(first, &a) == 0 && fstat(second, &b) == 0 && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

// Returns zero, or the errno of the write that failed.
int Write(int target, absl::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(target, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd writable{.fd = target, .events = POLLOUT};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

// Puts `prefix` at the start of each line, and after a carriage return that text follows. `last`
// is the byte before `text`.
std::string Prefixed(absl::string_view text, absl::string_view prefix, char last) {
  std::string result;
  result.reserve(text.size() + prefix.size());
  for (const char byte : text) {
    if (byte != '\r' && (last == '\n' || (last == '\r' && byte != '\n'))) {
      absl::StrAppend(&result, prefix);
    }
    result.push_back(byte);
    last = byte;
  }
  return result;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Relay>> Relay::Start() {
  Fd wake(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake) return absl::ErrnoToStatus(errno, "cannot make an eventfd");
  return std::unique_ptr<Relay>(new Relay(std::move(wake)));
}

Relay::Relay(Fd wake)
    : same_target_(SameFile(STDOUT_FILENO, STDERR_FILENO)),
      wake_(std::move(wake)),
      thread_(&Relay::Run, this) {}

Relay::~Relay() {
  {
    absl::MutexLock lock(&mutex_);
    draining_ = ending_ = true;
    eventfd_write(wake_.get(), 1);
  }
  thread_.join();
}

absl::StatusOr<int> Relay::Open(int target, std::string prefix) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  Adopt(Fd(ends[0]), target, std::move(prefix));
  return ends[1];
}

void Relay::Adopt(Fd read_end, int target, std::string prefix) {
  absl::MutexLock lock(&mutex_);
  opened_.push_back({.pipe = std::move(read_end), .target = target, .prefix = std::move(prefix)});
  eventfd_write(wake_.get(), 1);
}

void Relay::Print(absl::string_view message) {
  absl::MutexLock lock(&mutex_);
  absl::StrAppend(&messages_, "ringmend run: ", message, "\n");
  ++pending_requests_;
  eventfd_write(wake_.get(), 1);
}

void Relay::Drain() {
  absl::MutexLock lock(&mutex_);
  draining_ = true;
  ++pending_requests_;
  eventfd_write(wake_.get(), 1);
}

void Relay::Run() {
  for (bool ending = false; !ending;) {
    ReadReady(absl::InfiniteDuration());
    absl::ReleasableMutexLock lock(&mutex_);
    eventfd_t ignored = 0;
    eventfd_read(wake_.get(), &ignored);
    sources_.splice(sources_.end(), opened_);
    const std::string messages = std::exchange(messages_, "");
    const bool draining = std::exchange(draining_, false);
    const int requests = pending_requests_;
    ending = ending_;
    lock.Release();

    if (draining) {
      for (int reads = 0; reads < kLastReads && ReadReady(absl::ZeroDuration());) ++reads;
      for (Source& source : sources_) Close(source);
    }
    if (!messages.empty()) {
      ReadReady(absl::ZeroDuration());
      EndLine(STDERR_FILENO);
      Write(STDERR_FILENO, messages);
    }
    pending_requests_ -= requests;
  }
}

// Reads once from each pipe that has something. Returns whether any had.
bool Relay::ReadReady(absl::Duration limit) {
  sources_.remove_if([](const Source& source) { return !source.pipe; });
  std::vector<pollfd> waits;
  for (const Source& source : sources_) {
    waits.push_back({.fd = source.pipe.get(), .events = POLLIN});
    limit = std::min(limit, source.held_until - absl::Now());
  }
  waits.push_back({.fd = wake_.get(), .events = POLLIN});
  const timespec timeout =
      absl::ToTimespec(std::clamp(limit, absl::ZeroDuration(), absl::Hours(1)));
  ppoll(waits.data(), waits.size(), &timeout, nullptr);

  const absl::Time now = absl::Now();
  bool any = false;
  auto wait = waits.begin();
  for (Source& source : sources_) {
    if ((wait++)->revents != 0) {
      any = true;
      Read(source);
    } else if (now >= source.held_until) {
      Forward(source, source.held.size());
    }
  }
  return any;
}

void Relay::Read(Source& source) {
  std::array<char, kReadBytes> bytes;
  const ssize_t size = TEMP_FAILURE_RETRY(read(source.pipe.get(), bytes.data(), bytes.size()));
  if (size <= 0) return Close(source);
  const absl::string_view text(bytes.data(), size);
  absl::StrAppend(&source.held, text);
  if (const size_t end = text.rfind('\n'); end != absl::string_view::npos) {
    Forward(source, source.held.size() - text.size() + end + 1);
  }
  if (source.held.size() >= kHoldBytes) Forward(source, source.held.size());
  if (!source.held.empty()) {
    source.held_until = std::min(source.held_until, absl::Now() + kHoldTime);
  }
}

// Passes on the first `size` bytes that are held.
void Relay::Forward(Source& source, size_t size) {
  absl::string_view text(source.held.data(), size);
  if (size > 0 && LineOwner(source.target) != &source) {
    EndLine(source.target);
    // If another process cut into this one's line, that line has had its newline.
    if (source.last != '\n' && text.front() == '\n') text.remove_prefix(1);
    source.last = '\n';
  }
  if (!text.empty()) {
    const int error = Write(source.target, Prefixed(text, source.prefix, source.last));
    if (error == EPIPE) {
      // The process then meets a broken pipe, as it would without a launcher in between.
      source.pipe = Fd();
      text = "\n";
    } else if (error != 0 && source.target == STDOUT_FILENO && !std::exchange(warned_, true)) {
      // On a full disk, say, dropping the text is better than ending the job.
      EndLine(STDERR_FILENO);
      Write(STDERR_FILENO,
            absl::StrCat("ringmend run: warning: ",
                         absl::ErrnoToStatus(error, "standard output is being dropped").message(),
                         "\n"));
    }
    source.last = text.back();
    LineOwner(source.target) = source.last == '\n' ? nullptr : &source;
  }
  source.held.erase(0, source.pipe ? size : std::string::npos);
  source.held_until = absl::InfiniteFuture();
}

void Relay::EndLine(int target) {
  if (const Source* owner = std::exchange(LineOwner(target), nullptr)) Write(owner->target, "\n");
}

void Relay::Close(Source& source) {
  Forward(source, source.held.size());
  if (LineOwner(source.target) == &source) EndLine(source.target);
  source.pipe = Fd();
}

}  // namespace ringmend
