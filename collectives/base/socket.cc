#include "collectives/base/socket.h"

#include <array>
#include <cerrno>
#include <cstring>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"

namespace ringmend {
namespace {

struct Attachment {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

std::optional<size_t> Result(ssize_t result) {
  if (result > 0) return static_cast<size_t>(result);
  if (result < 0 && (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS)) return 0;
  return std::nullopt;
}

Fd NewUnixSocket() { return Fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)); }

}  // namespace

std::optional<size_t> SendSome(int socket, Bytes bytes, int attached) {
  constexpr int kFlags = MSG_DONTWAIT | MSG_NOSIGNAL;
  if (attached < 0) return Result(send(socket, bytes.data(), bytes.size(), kFlags));
  iovec vector{const_cast<std::byte*>(bytes.data()), bytes.size()};
  Attachment control;
  msghdr message{.msg_iov = &vector,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  *header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(header), &attached, sizeof attached);
  return Result(sendmsg(socket, &message, kFlags));
}

std::optional<size_t> ReceiveSome(int socket, MutableBytes bytes, std::deque<Fd>* attached) {
  if (attached == nullptr) return Result(recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT));
  iovec vector{bytes.data(), bytes.size()};
  Attachment control;
  // Without the padding, in which the kernel would put a second descriptor.
  msghdr message{.msg_iov = &vector,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = CMSG_LEN(sizeof(int))};
  const std::optional<size_t> size =
      Result(recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC));
  if (size.value_or(0) == 0) return size;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message); header && header->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    attached->emplace_back(fd);
  } else if ((message.msg_flags & MSG_CTRUNC) != 0) {
    attached->emplace_back();  // This process may open no more files.
  }
  return size;
}

absl::StatusOr<AddressList> GetAddressList(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (error == 0) return AddressList(found, freeaddrinfo);
  return absl::NotFoundError(absl::StrCat("cannot resolve ", host, ": ", gai_strerror(error)));
}

std::string NumericHost(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, sizeof(sockaddr_in6), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

std::string NumericHost(int socket, int (*end)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  return end(socket, address, &size) == 0 ? NumericHost(address) : "";
}

bool IsLoopback(absl::string_view numeric_host) {
  return numeric_host == "::1" || absl::StartsWith(numeric_host, "127.") ||
         absl::StartsWith(numeric_host, "::ffff:127.");
}

absl::StatusOr<UnixAddress> UnixAddress::Parse(absl::string_view name) {
  UnixAddress result;
  constexpr size_t kLongest = sizeof result.address.sun_path - 1;
  if (name.empty() || name.size() > kLongest) {
    return absl::InvalidArgumentError(absl::StrCat("the socket name \"", absl::CEscape(name),
                                                   "\" must have 1 to ", kLongest, " characters"));
  }
  std::memcpy(result.address.sun_path, name.data(), name.size());
  if (name[0] == '@') result.address.sun_path[0] = '\0';
  result.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + name.size());
  return result;
}

absl::StatusOr<Fd> ListenUnix(absl::string_view name) {
  RINGMEND_ASSIGN(const UnixAddress address, UnixAddress::Parse(name));
  Fd socket = NewUnixSocket();
  if (!socket || bind(socket.get(), address.get(), address.size) != 0 ||
      listen(socket.get(), SOMAXCONN) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot listen on unix:", name));
  }
  return socket;
}

absl::StatusOr<Fd> ConnectUnix(absl::string_view name) {
  RINGMEND_ASSIGN(const UnixAddress address, UnixAddress::Parse(name));
  Fd socket = NewUnixSocket();
  if (!socket || connect(socket.get(), address.get(), address.size) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot connect to unix:", name));
  }
  return socket;
}

}  // namespace ringmend
