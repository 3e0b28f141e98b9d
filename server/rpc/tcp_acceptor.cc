#include "server/rpc/tcp_acceptor.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "collectives/base/errors.h"
#include "collectives/base/socket.h"
#include "server/config/address.h"

namespace ringmend {
namespace {

constexpr absl::Duration kRetryDelay = absl::Milliseconds(20);

// Returns an errno, or zero if it has added a socket to `listeners`.
int BindOne(const std::string& host, int port, std::vector<Fd>& listeners) {
  const absl::StatusOr<AddressList> addresses = GetAddressList(host, port);
  if (!addresses.ok()) return EADDRNOTAVAIL;
  const addrinfo& address = **addresses;
  Fd listener(socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!listener) return errno;
  const int on = 1;
  const int off = 0;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(listener.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);  // Connections inherit it.
  if (address.ai_family == AF_INET6) {
    setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  }
  if (bind(listener.get(), address.ai_addr, address.ai_addrlen) != 0) return errno;
  listeners.push_back(std::move(listener));
  return 0;
}

bool IsAbsentAddress(int error) { return error == EADDRNOTAVAIL || error == EAFNOSUPPORT; }

absl::Status CannotListen(const std::string& address, int error) {
  absl::string_view advice;
  if (error == EADDRINUSE) advice = "; is another worker running on this port?";
  if (error == EADDRNOTAVAIL) {
    advice = "; it is not an address of this host, so check rank and peers, or set listen";
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "cannot listen on ", address, ": ", std::generic_category().message(error), advice));
}

}  // namespace

absl::StatusOr<std::unique_ptr<TcpAcceptor>> TcpAcceptor::Bind(
    const std::vector<std::string>& hosts, int port, std::string name, int rank) {
  std::unique_ptr<TcpAcceptor> acceptor(new TcpAcceptor(std::move(name), rank));
  for (const std::string& host : hosts) {
    int error = BindOne(IsWildcard(host) ? "::" : host, port, acceptor->listeners_);
    if (IsWildcard(host) && IsAbsentAddress(error)) {
      error = BindOne("0.0.0.0", port, acceptor->listeners_);
    }
    // A name may also stand for addresses that this host lacks, such as ::1 without IPv6.
    if (error != 0 && !IsAbsentAddress(error)) return CannotListen(acceptor->name_, error);
  }
  if (acceptor->listeners_.empty()) return CannotListen(acceptor->name_, EADDRNOTAVAIL);
  return acceptor;
}

TcpAcceptor::~TcpAcceptor() {
  stopping_ = true;
  for (const Fd& listener : listeners_) shutdown(listener.get(), SHUT_RDWR);  // Ends poll().
  if (thread_.joinable()) thread_.join();
}

absl::Status TcpAcceptor::Start(Handler handler) {
  for (const Fd& listener : listeners_) {
    if (listen(listener.get(), SOMAXCONN) != 0) return CannotListen(name_, errno);
  }
  thread_ = std::thread([this, handler = std::move(handler)] { Run(handler); });
  return absl::OkStatus();
}

void TcpAcceptor::Run(const Handler& handler) {
  pthread_setname_np(pthread_self(), "ringmend-accept");
  std::vector<pollfd> fds;
  for (const Fd& listener : listeners_) fds.push_back({.fd = listener.get(), .events = POLLIN});
  // It is given up when descriptors run out. A worker that accepted no one would take its peers for
  // lost, since it would get no message from them.
  Fd spare;
  for (bool logged = false; !stopping_;) {
    if (!spare) spare = Fd(eventfd(0, EFD_CLOEXEC));
    if (poll(fds.data(), fds.size(), -1) < 0) absl::SleepFor(kRetryDelay);
    for (const pollfd& fd : fds) {
      if (fd.revents == 0 || stopping_) continue;
      const auto accept = [&] {
        return accept4(fd.fd, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      };
      int socket = accept();
      if (socket < 0 && errno == EMFILE && spare) {
        spare = Fd();
        socket = accept();
      }
      const int error = errno;
      if (socket >= 0) {
        handler(fd.fd, socket);
      } else if (error != EAGAIN && error != ECONNABORTED && !stopping_) {
        // The connection stays in the backlog until this process has a descriptor for it.
        if (!std::exchange(logged, true)) {
          Log(rank_, absl::StrCat("cannot accept a connection on ", name_, ": ",
                                  std::generic_category().message(error), "; retrying"));
        }
        absl::SleepFor(kRetryDelay);
      }
    }
  }
}

}  // namespace ringmend
