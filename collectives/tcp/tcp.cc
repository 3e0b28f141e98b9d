#include "collectives/tcp/tcp.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/socket.h"

namespace ringmend {
namespace {

constexpr size_t kBufferBytes = size_t{128} << 10;
constexpr size_t kMostDiscardedBytes = size_t{1} << 30;
// A shorter read goes through the buffer, so that one system call fetches header and payload.
constexpr size_t kShortestDirectRead = size_t{4} << 10;
constexpr std::array<std::byte, 1> kHelloAck{std::byte{'R'}};

bool PeerIsOnThisHost(int socket) {
  const std::string peer = NumericHost(socket, getpeername);
  return peer == NumericHost(socket, getsockname) || IsLoopback(peer);
}

class TcpLink final : public Link {
 public:
  explicit TcpLink(Fd socket) : socket_(std::move(socket)) {
    const int on = 1;
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    // Loopback has no congestion, and where BBR is the default its pacing timers cost a third of
    // the time. Reno is available on every kernel and to unprivileged users.
    if (PeerIsOnThisHost(socket_.get())) {
      constexpr std::string_view kReno = "reno";
      setsockopt(socket_.get(), IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
    }
  }

  // Discards unread bytes. Closing with any would reset the connection and drop unsent data.
  ~TcpLink() override {
    for (size_t discarded = 0; discarded < kMostDiscardedBytes; discarded += kBufferBytes) {
      const ssize_t size =
          recv(socket_.get(), buffer_->data(), kBufferBytes, MSG_TRUNC | MSG_DONTWAIT);
      if (std::cmp_less(size, kBufferBytes)) break;
    }
  }

  size_t Write(Bytes bytes) override { return CountOrMarkBroken(SendSome(socket_.get(), bytes)); }

  Bytes Peek(size_t most) override {
    if (unread_.empty()) {
      const MutableBytes space(buffer_->data(), most <= kShortestDirectRead
                                                    ? kBufferBytes
                                                    : std::min(most, kBufferBytes));
      unread_ = space.first(CountOrMarkBroken(ReceiveSome(socket_.get(), space)));
    }
    return unread_.first(std::min(most, unread_.size()));
  }

  bool Consume(size_t size) override {
    unread_ = unread_.subspan(size);
    return true;
  }

  size_t Read(MutableBytes out) override {
    if (unread_.empty() && out.size() > kShortestDirectRead) {
      return CountOrMarkBroken(ReceiveSome(socket_.get(), out));
    }
    const Bytes view = Peek(out.size());
    CopyBytes(view, out.data());
    Consume(view.size());
    return view.size();
  }

  const char* kind() const override { return "tcp"; }

  bool Broken() override { return broken_; }

  std::optional<pollfd> Arm(Interest interest) override {
    if (broken_ || (interest.read && !unread_.empty())) return std::nullopt;
    const int events = (interest.read ? POLLIN : 0) | (interest.write ? POLLOUT : 0);
    return pollfd{.fd = socket_.get(), .events = static_cast<int16_t>(events)};
  }

 private:
  // At the offset that malloc would give it, the kernel's copy meets the slow case of CopyBytes.
  struct alignas(kSmallPageBytes) Buffer : std::array<std::byte, kBufferBytes> {};

  size_t CountOrMarkBroken(std::optional<size_t> result) {
    if (!result) broken_ = true;
    return result.value_or(0);
  }

  const Fd socket_;
  const std::unique_ptr<Buffer> buffer_ = std::make_unique_for_overwrite<Buffer>();
  Bytes unread_;
  bool broken_ = false;
};

Fd NewSocket(const addrinfo& address) {
  return Fd(socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

absl::Status Unreachable(int error) {
  return absl::NotFoundError(std::generic_category().message(error));
}

absl::Status Connect(int socket, const addrinfo& address, absl::Duration connect_timeout,
                     Waiter& waiter) {
  if (connect(socket, address.ai_addr, address.ai_addrlen) != 0 && errno != EINPROGRESS) {
    return Unreachable(errno);
  }
  pollfd fd{.fd = socket, .events = POLLOUT};
  for (const absl::Duration deadline = Uptime() + connect_timeout; fd.revents == 0;) {
    const bool last_attempt = Uptime() > deadline;
    RINGMEND_TRY(waiter.Sleep({&fd, 1}));
    if (last_attempt && fd.revents == 0) return Unreachable(ETIMEDOUT);
  }
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size);
  return error == 0 ? absl::OkStatus() : Unreachable(error);
}

// A frozen peer's kernel accepts the connection, but no answer comes. Only the waiter ends that
// wait.
absl::Status Handshake(int socket, const LinkHello& hello, Waiter& waiter) {
  if (SendSome(socket, BytesIn(hello)) != sizeof hello) return Unreachable(ECONNRESET);
  std::array<std::byte, 1> answer{};
  while (ReceiveSome(socket, answer) == 0) {
    pollfd fd{.fd = socket, .events = POLLIN};
    RINGMEND_TRY(waiter.Sleep({&fd, 1}));
  }
  return answer == kHelloAck ? absl::OkStatus() : Unreachable(ECONNRESET);
}

}  // namespace

absl::StatusOr<TcpListener> ListenTcp(const std::string& host, const Secret& secret,
                                      const LinkSink& sink) {
  RINGMEND_ASSIGN(const AddressList addresses, GetAddressList(host, 0));
  int error = 0;
  for (const addrinfo* address = addresses.get(); address; address = address->ai_next) {
    Fd listener = NewSocket(*address);
    sockaddr_in6 bound{};  // The port is at the same place in both families.
    socklen_t size = sizeof bound;
    if (!listener || bind(listener.get(), address->ai_addr, address->ai_addrlen) != 0 ||
        listen(listener.get(), SOMAXCONN) != 0 ||
        getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
      error = errno;
      continue;
    }
    const auto on_hello = [sink](const LinkHello& hello, Fd socket, Fd /*attached*/) {
      SendSome(socket.get(), kHelloAck);
      sink(hello, std::make_unique<TcpLink>(std::move(socket)));
    };
    return TcpListener{std::make_unique<Acceptor>(std::move(listener), secret, on_hello),
                       ntohs(bound.sin6_port)};
  }
  return absl::ErrnoToStatus(error, absl::StrCat("cannot listen on ", host));
}

absl::StatusOr<std::unique_ptr<Link>> DialTcp(const std::string& host, int port,
                                              const LinkHello& hello,
                                              absl::Duration connect_timeout, Waiter& waiter) {
  RINGMEND_ASSIGN(const AddressList addresses, GetAddressList(host, port));
  absl::Status status;
  for (const addrinfo* address = addresses.get(); address; address = address->ai_next) {
    // The kernel repeats a lost SYN at growing intervals, and could miss the end of an outage. So
    // the last part of the time goes to a new socket.
    Fd socket;
    for (const absl::Duration limit : {connect_timeout * 0.8, connect_timeout * 0.2}) {
      socket = NewSocket(*address);
      status = socket ? Connect(socket.get(), *address, limit, waiter) : Unreachable(errno);
      if (status != Unreachable(ETIMEDOUT)) break;
    }
    if (status.ok()) status = Handshake(socket.get(), hello, waiter);
    if (status.ok()) return std::make_unique<TcpLink>(std::move(socket));
    if (!absl::IsNotFound(status)) break;
  }
  return status;
}

}  // namespace ringmend
