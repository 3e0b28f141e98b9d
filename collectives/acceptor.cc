#include "collectives/acceptor.h"

#include <sys/socket.h>

#include <cerrno>
#include <utility>
#include <vector>

#include "collectives/base/socket.h"

namespace ringmend {
namespace {

// Past this, each new connection that stays silent pushes out the oldest.
constexpr size_t kMostStrangers = 128;

// Takes the same time wherever they differ.
bool Equal(const Secret& a, const Secret& b) {
  volatile unsigned difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace

Acceptor::Acceptor(Fd listener, const Secret& secret, Welcome welcome)
    : listener_(std::move(listener)),
      secret_(secret),
      welcome_(std::move(welcome)),
      thread_([this] { Serve(); }) {}

Acceptor::~Acceptor() {
  waiter_.Abort(absl::CancelledError("closed"));
  shutdown(listener_.get(), SHUT_RDWR);  // Ends the poll.
  thread_.join();
}

void Acceptor::Serve() {
  for (std::vector<pollfd> fds;;) {
    fds.assign(1, {.fd = listener_.get(), .events = POLLIN});
    for (const Stranger& stranger : strangers_) fds.push_back({stranger.socket.get(), POLLIN});
    // Not in the waiter, whose ticks would be much of what an idle worker does.
    poll(fds.data(), fds.size(), -1);
    if (waiter_.aborted()) return;
    strangers_.remove_if([this](Stranger& stranger) { return Hear(stranger); });
    if (fds[0].revents != 0) Accept();
  }
}

void Acceptor::Accept() {
  Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket) {
    // Out of files, the connection stays in the backlog, and would keep this thread busy.
    if (errno != EAGAIN) waiter_.Sleep().IgnoreError();
    return;
  }
  if (strangers_.size() == kMostStrangers) strangers_.pop_front();
  strangers_.push_back({.socket = std::move(socket)});
}

bool Acceptor::Hear(Stranger& stranger) {
  const MutableBytes rest = WritableBytesIn(stranger.hello).subspan(stranger.received);
  const std::optional<size_t> size = ReceiveSome(stranger.socket.get(), rest, &stranger.attached);
  if (!size || stranger.attached.size() > 1) return true;
  stranger.received += *size;
  if (*size < rest.size()) return false;
  if (Equal(stranger.hello.secret, secret_)) {
    welcome_(stranger.hello, std::move(stranger.socket),
             stranger.attached.empty() ? Fd() : std::move(stranger.attached.front()));
  }
  return true;
}

}  // namespace ringmend
