#include "collectives/base/message_socket.h"

#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/interrupt.h"
#include "collectives/base/silence_timer.h"
#include "collectives/base/socket.h"

namespace ringmend {
namespace {

using Length = uint32_t;  // Goes before each message.
constexpr size_t kSmallestRead = 4096;
constexpr size_t kMostFiles = 16;

absl::Status Ended() { return absl::UnavailableError("its connection closed"); }

}  // namespace

MessageSocket::MessageSocket(Fd socket) : socket_(std::move(socket)) {}

std::optional<pid_t> MessageSocket::TrustedPeer() const {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  if (peer.uid != geteuid() && peer.uid != 0) return std::nullopt;
  return peer.pid;
}

void MessageSocket::HangUp() { shutdown(socket_.get(), SHUT_RDWR); }

absl::Status MessageSocket::Send(absl::string_view message, Waiter& waiter, int attached) {
  return Write(message, &waiter, attached);
}

void MessageSocket::TrySend(absl::string_view message, int attached) {
  Write(message, nullptr, attached).IgnoreError();
}

absl::Status MessageSocket::Write(absl::string_view message, Waiter* waiter, int attached) {
  const MutexLock lock(send_mutex_);
  const auto length = static_cast<Length>(message.size());
  outgoing_.assign(reinterpret_cast<const char*>(&length), sizeof length);
  outgoing_.append(message.data(), message.size());
  for (Bytes rest = std::as_bytes(std::span(outgoing_)); !rest.empty();) {
    const std::optional<size_t> sent =
        SendSome(socket_.get(), rest, rest.size() == outgoing_.size() ? attached : -1);
    if (!sent || (*sent == 0 && waiter == nullptr)) return Ended();
    rest = rest.subspan(*sent);
    pollfd fd{.fd = socket_.get(), .events = POLLOUT};
    if (*sent == 0) RINGMEND_TRY(waiter->Sleep({&fd, 1}));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<absl::string_view>> MessageSocket::Poll() {
  for (;;) {
    Length length = 0;
    if (end_ - begin_ >= sizeof length) {
      std::memcpy(&length, &incoming_[begin_], sizeof length);
      if (length > kMaxMessageBytes || files_.size() > kMostFiles) {
        return absl::UnavailableError("it sent a message that is over the limit");
      }
      if (end_ - begin_ >= sizeof length + length) {
        const size_t start = std::exchange(begin_, begin_ + sizeof length + length) + sizeof length;
        return absl::string_view(reinterpret_cast<const char*>(incoming_.data()) + start, length);
      }
    }
    if (begin_ > 0) std::memmove(incoming_.data(), incoming_.data() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 0);
    incoming_.resize(std::max(incoming_.size(), kSmallestRead + length));
    const auto size = ReceiveSome(socket_.get(), std::span(incoming_).subspan(end_), &files_);
    if (!size) return Ended();
    if (*size == 0) return std::nullopt;
    end_ += *size;
  }
}

absl::StatusOr<absl::string_view> MessageSocket::Receive(Waiter& waiter) {
  // A reply has seldom arrived yet, so sleeping before the first read saves a system call.
  for (bool look = begin_ < end_;; look = true) {
    if (look) {
      RINGMEND_ASSIGN(const std::optional<absl::string_view> message, Poll());
      if (message) return *message;
    }
    pollfd fd{.fd = socket_.get(), .events = POLLIN};
    RINGMEND_TRY(waiter.Sleep({&fd, 1}));
  }
}

Fd MessageSocket::TakeFile() {
  if (files_.empty()) return {};
  Fd file = std::move(files_.front());
  files_.pop_front();
  return file;
}

absl::Status MessageSocket::RunHeartbeats(
    Heartbeat heartbeat, Waiter& waiter,
    absl::FunctionRef<absl::Status(absl::string_view)> on_message) {
  // Watch the process too: a forked child keeps the socket open, and would hide its parent's death.
  const Fd process(static_cast<int>(syscall(SYS_pidfd_open, TrustedPeer().value_or(0), 0)));
  std::array<pollfd, 2> fds = {{{socket_.get(), POLLIN}, {process.get(), POLLIN}}};
  SilenceTimer silence;
  for (absl::Duration next_send, now = Uptime();;) {
    RINGMEND_ASSIGN(const std::optional<absl::string_view> message, Poll());
    if (message) {
      silence.Reset();
      if (!message->empty()) RINGMEND_TRY(on_message(*message));
      continue;
    }
    if (fds[1].revents != 0) return absl::UnavailableError("its process ended");
    if (silence.elapsed() >= heartbeat.timeout) {
      return absl::UnavailableError(
          absl::StrCat("it was silent for ", absl::FormatDuration(heartbeat.timeout)));
    }
    // Skip the heartbeat while the socket is full, so that a frozen peer cannot block this loop.
    if (pollfd writable{socket_.get(), POLLOUT}; now >= next_send) {
      if (poll(&writable, 1, 0) == 1) TrySend({});
      next_send = now + heartbeat.interval;
    }
    // Both processes may have been paused together. So stop just short of the timeout, and poll
    // once more before reaching it, which gives the peer time to send.
    const absl::Duration almost =
        heartbeat.timeout - std::min(kInterruptInterval, heartbeat.interval);
    const absl::Duration left =
        (silence.elapsed() < almost ? almost : heartbeat.timeout) - silence.elapsed();
    const absl::Duration sleep = std::min(next_send - now, left);
    RINGMEND_TRY(waiter.Sleep(fds, sleep));
    now = Uptime();
    silence.Advance(now, std::min(sleep + kInterruptInterval, left));
  }
}

}  // namespace ringmend
