#include "cli/launch/port.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

namespace ringmend {

absl::StatusOr<ReservedPort> ReservedPort::Take() {
  ReservedPort port(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  // The wildcard address, because PyTorch's store needs its port on all of them.
  sockaddr_in address{.sin_family = AF_INET};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int on = 1;
  if (port.socket_ < 0 || bind(port.socket_, generic, size) != 0 ||
      setsockopt(port.socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      getsockname(port.socket_, generic, &size) != 0) {
    return absl::ErrnoToStatus(errno, "cannot reserve a port");
  }
  port.number_ = ntohs(address.sin_port);
  return port;
}

ReservedPort::~ReservedPort() {
  if (socket_ >= 0) close(socket_);
}

}  // namespace ringmend
