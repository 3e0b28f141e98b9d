#include "collectives/tcp/tcp.h"

#include <netinet/in.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/socket.h"
#include "collectives/tcp/tcp_link.h"

namespace ringmend {
namespace {

constexpr std::array<std::byte, 1> kHelloAck{std::byte{'R'}};
// An acceptor that has too many pending connections drops the oldest. A TLS handshake is pending
// for a whole round trip, so that can happen to a peer when hundreds dial at once.
constexpr int kMostTlsAttempts = 6;
constexpr absl::Duration kFirstTlsRetry = absl::Milliseconds(10);

class TcpCandidate final : public Acceptor::Candidate {
 public:
  TcpCandidate(Fd socket, LinkSink sink, TlsServer server)
      : connection_{std::move(socket)}, sink_(std::move(sink)), server_(std::move(server)) {
    TuneLinkSocket(connection_.socket.get());
  }

  pollfd Awaited() const override {
    return {.fd = connection_.socket.get(),
            .events = connection_.tls ? connection_.tls->handshake_events() : int16_t{POLLIN}};
  }

  std::optional<size_t> Receive(MutableBytes out) override {
    if (!server_.context) return connection_.Receive(out);
    // Not sooner, so that a silent connection takes no memory for TLS.
    if (!connection_.tls) {
      connection_.tls = TlsSession::Accept(*server_.context(), connection_.socket.get());
    }
    if (connection_.tls->Handshake()) return connection_.Receive(out);
    const absl::Status& failure = connection_.tls->failure();
    if (failure.ok()) return 0;
    if (server_.on_refusal && !absl::IsUnavailable(failure)) {
      server_.on_refusal(host_, failure);
    }
    return std::nullopt;
  }

  void Admit(const LinkHello& hello) override {
    connection_.Send(kHelloAck);
    sink_(hello, NewTcpLink(std::move(connection_)));
  }

 private:
  TcpConnection connection_;
  const std::string host_ = NumericHost(connection_.socket.get(), getpeername);
  const LinkSink sink_;
  const TlsServer server_;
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

// The kernel repeats a lost SYN at growing intervals, and could miss the end of an outage. So the
// last part of the time goes to a new socket.
absl::StatusOr<TcpConnection> Open(const addrinfo& address, const TcpTarget& target,
                                   absl::Duration connect_timeout, Waiter& waiter) {
  TcpConnection connection;
  absl::Status status;
  for (const absl::Duration limit : {connect_timeout * 0.8, connect_timeout * 0.2}) {
    connection.socket = NewSocket(address);
    status = connection.socket ? Connect(connection.socket.get(), address, limit, waiter)
                               : Unreachable(errno);
    if (status != Unreachable(ETIMEDOUT)) break;
  }
  RINGMEND_TRY(status);
  TuneLinkSocket(connection.socket.get());
  if (target.tls) {
    connection.tls = TlsSession::Connect(*target.tls, connection.socket.get(), target.host);
  }
  return connection;
}

// Returns once the TLS handshake is complete or has failed. An error is the waiter's.
absl::Status AwaitHandshake(const TcpConnection& connection, Waiter& waiter) {
  while (!connection.tls->Handshake() && connection.tls->failure().ok()) {
    pollfd fd{.fd = connection.socket.get(), .events = connection.tls->handshake_events()};
    RINGMEND_TRY(waiter.Sleep({&fd, 1}));
  }
  return absl::OkStatus();
}

// A frozen peer's kernel accepts the connection, but no answer comes. Only the waiter ends that
// wait.
absl::Status SendHello(const TcpConnection& connection, const LinkHello& hello, Waiter& waiter) {
  if (connection.tls) RINGMEND_TRY(AwaitHandshake(connection, waiter));
  // If the peer has hung up, the alert that says why can still be received.
  if (connection.Send(BytesIn(hello)).value_or(sizeof hello) != sizeof hello) {
    return Unreachable(ECONNRESET);
  }
  std::array<std::byte, 1> answer{};
  while (connection.Receive(answer) == 0) {
    pollfd fd{.fd = connection.socket.get(), .events = POLLIN};
    RINGMEND_TRY(waiter.Sleep({&fd, 1}));
  }
  if (answer == kHelloAck) return absl::OkStatus();
  absl::Status cause = connection.tls ? connection.tls->failure() : absl::OkStatus();
  if (cause.ok() || absl::IsUnavailable(cause)) return Unreachable(ECONNRESET);
  if (absl::IsUnauthenticated(cause) || absl::IsResourceExhausted(cause)) return cause;
  return absl::NotFoundError(cause.message());
}

absl::StatusOr<std::unique_ptr<Link>> DialAddress(const addrinfo& address, const TcpTarget& target,
                                                  const LinkHello& hello,
                                                  absl::Duration connect_timeout, Waiter& waiter) {
  absl::Duration pause = kFirstTlsRetry;
  for (int attempt = 1;; ++attempt, pause *= 2) {
    RINGMEND_ASSIGN(TcpConnection connection, Open(address, target, connect_timeout, waiter));
    absl::Status status = SendHello(connection, hello, waiter);
    if (status.ok()) return NewTcpLink(std::move(connection));
    if (!target.tls || status != Unreachable(ECONNRESET)) return status;
    if (attempt == kMostTlsAttempts) {
      return absl::NotFoundError("it closed the connection without an answer; does it use TLS?");
    }
    RINGMEND_TRY(waiter.Sleep({}, pause));
  }
}

}  // namespace

absl::StatusOr<TcpListener> ListenTcp(const std::string& host, const Secret& secret,
                                      const LinkSink& sink, const TlsServer& tls) {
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
    const auto new_candidate = [sink, tls](Fd socket) {
      return std::make_unique<TcpCandidate>(std::move(socket), sink, tls);
    };
    return TcpListener{std::make_unique<Acceptor>(std::move(listener), secret, new_candidate),
                       ntohs(bound.sin6_port)};
  }
  return absl::ErrnoToStatus(error, absl::StrCat("cannot listen on ", host));
}

absl::StatusOr<std::unique_ptr<Link>> DialTcp(const TcpTarget& target, const LinkHello& hello,
                                              absl::Duration connect_timeout, Waiter& waiter) {
  RINGMEND_ASSIGN(const AddressList addresses, GetAddressList(target.host, target.port));
  absl::StatusOr<std::unique_ptr<Link>> link;
  for (const addrinfo* address = addresses.get(); address; address = address->ai_next) {
    link = DialAddress(*address, target, hello, connect_timeout, waiter);
    if (!absl::IsNotFound(link.status())) break;
  }
  return link;
}

absl::Status TryTlsHandshake(const TcpTarget& target, absl::Duration limit) {
  RINGMEND_ASSIGN(const AddressList addresses, GetAddressList(target.host, target.port));
  Waiter waiter([limit](absl::Duration waited) {
    return waited < limit ? absl::OkStatus() : absl::DeadlineExceededError("no answer");
  });
  absl::StatusOr<TcpConnection> connection;
  for (const addrinfo* address = addresses.get(); address; address = address->ai_next) {
    connection = Open(*address, target, limit, waiter);
    if (!absl::IsNotFound(connection.status())) break;
  }
  RINGMEND_TRY(connection.status());
  RINGMEND_TRY(AwaitHandshake(*connection, waiter));
  return connection->tls->failure();
}

}  // namespace ringmend
