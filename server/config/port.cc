#include "server/config/port.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>

namespace ringmend {

absl::StatusOr<ReservedPort> ReservedPort::Take() {
  ReservedPort port;
  port.socket_ = Fd(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int fd = port.socket_.get();
  // Binds the wildcard address, because PyTorch's store needs its port on every interface.
  sockaddr_in address{.sin_family = AF_INET};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int on = 1;
  if (fd < 0 || bind(fd, generic, size) != 0 ||
      setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      getsockname(fd, generic, &size) != 0) {
    return absl::ResourceExhaustedError(
        absl::ErrnoToStatus(errno, "cannot reserve a port").message());
  }
  port.number_ = ntohs(address.sin_port);
  return port;
}

}  // namespace ringmend
