#include "collectives/acceptor.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <new>

#include "collectives/base/socket.h"

namespace ringmend {

// The limit on connections that have not sent a whole hello. Beyond it, the oldest is dropped.
constexpr size_t kMaxPendingConnections = 128;

Acceptor::Acceptor(Fd listener, const Secret& secret, CandidateFactory new_candidate)
    : listener_(std::move(listener)),
      secret_(secret),
      new_candidate_(std::move(new_candidate)),
      thread_([this] { Serve(); }) {}

Acceptor::~Acceptor() {
  waiter_.Abort(absl::CancelledError("closed"));
  shutdown(listener_.get(), SHUT_RDWR);  // Wakes the thread from poll().
  thread_.join();
}

void Acceptor::Serve() {
  for (std::array<pollfd, 1 + kMaxPendingConnections> all{};;) {
    const std::span fds = std::span(all).first(1 + pending_.size());
    fds[0] = {.fd = listener_.get(), .events = POLLIN};
    std::ranges::transform(pending_, fds.begin() + 1,
                           [](const auto& connection) { return connection.candidate->Awaited(); });
    // Calls poll() directly: the waiter wakes up periodically, which would be a large share of an
    // idle worker's CPU time.
    poll(fds.data(), fds.size(), -1);
    if (waiter_.aborted()) return;
    auto connection = pending_.begin();
    for (const pollfd& fd : fds.subspan(1)) {
      const bool is_done = fd.revents != 0 && ReadHello(*connection);
      connection = is_done ? pending_.erase(connection) : std::next(connection);
    }
    if (fds[0].revents != 0) Accept();
  }
}

// Without memory, these two drop the connection, and the peer dials again or reports the failure.
void Acceptor::Accept() try {
  Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket) {
    // When the process is out of file descriptors, the connection stays in the backlog and poll()
    // returns at once. Sleep, so that this thread does not spin.
    if (errno != EAGAIN) waiter_.Sleep().IgnoreError();
    return;
  }
  if (pending_.size() == kMaxPendingConnections) pending_.pop_front();
  pending_.push_back({.candidate = new_candidate_(std::move(socket))});
} catch (const std::bad_alloc&) {
  return;
}

bool Acceptor::ReadHello(PendingConnection& connection) try {
  const MutableBytes rest = WritableBytesIn(connection.hello).subspan(connection.received);
  const std::optional<size_t> size = connection.candidate->Receive(rest);
  if (!size) return true;
  connection.received += *size;
  if (*size < rest.size()) return false;
  if (SecretsEqual(connection.hello.secret, secret_)) connection.candidate->Admit(connection.hello);
  return true;
} catch (const std::bad_alloc&) {
  return true;
}

}  // namespace ringmend
