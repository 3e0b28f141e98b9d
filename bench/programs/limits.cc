// Measures lower bounds on the time of an all-reduce between two ranks, each of which must receive
// `size` bytes. Two threads each copy that much memory, or exchange it over a loopback socket
// (--socket), or only read and rewrite their own tensor (--in_place).
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>
#include <utility>

#include "absl/flags/flag.h"
#include "bench/programs/flags.h"
#include "cli/bench/sweep.h"
#include "collectives/base/bytes.h"
#include "collectives/base/fd.h"
#include "collectives/kernels.h"

ABSL_FLAG(bool, socket, false, "Time the socket instead of the copy");
ABSL_FLAG(bool, in_place, false, "Time a pass over the tensor instead of the copy");

namespace ringmend {
namespace {

// Small enough that the kernel's copy of it is still in the cache when it is received.
constexpr size_t kSegment = 256 << 10;

void Require(bool condition, const char* what) {
  if (condition) return;
  std::perror(what);
  std::_Exit(EXIT_FAILURE);
}

std::pair<Fd, Fd> ConnectedSockets() {
  const Fd listener(socket(AF_INET, SOCK_STREAM, 0));
  Fd client(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  Require(bind(listener.get(), generic, size) == 0 && listen(listener.get(), 1) == 0 &&
              getsockname(listener.get(), generic, &size) == 0 &&
              connect(client.get(), generic, size) == 0,
          "connecting over loopback");
  Fd server(accept(listener.get(), nullptr, nullptr));
  const int on = 1;
  for (const int fd : {client.get(), server.get()}) {
    Require(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "TCP_NODELAY");
  }
  return {std::move(client), std::move(server)};
}

size_t BytesTransferred(ssize_t result) {
  Require(result > 0 || (result < 0 && errno == EAGAIN), "exchanging bytes");
  return std::max<ssize_t>(result, 0);
}

// Replaces `data` with the other side's, without ever sleeping.
void Exchange(int fd, char* data, size_t size) {
  for (size_t sent = 0, received = 0; received < size;) {
    const size_t window = std::min(size, received + kSegment);
    if (sent < window) sent += BytesTransferred(send(fd, data + sent, window - sent, MSG_DONTWAIT));
    if (received < sent)
      received += BytesTransferred(recv(fd, data + received, sent - received, MSG_DONTWAIT));
  }
}

// Aligned like the tensors of the other benchmarks, since the speed of a copy depends on that.
std::shared_ptr<void> FilledPages(size_t size) {
  void* memory = nullptr;
  errno = posix_memalign(&memory, kSmallPageBytes, size);
  Require(errno == 0, "allocating a tensor");
  return {std::memset(memory, 1, size), std::free};
}

void RunSide(const BenchOptions& options, int fd, bool prints) {
  const bool over_socket = absl::GetFlag(FLAGS_socket);
  const bool in_place = absl::GetFlag(FLAGS_in_place);
  const size_t largest = *std::max_element(options.sizes.begin(), options.sizes.end());
  const std::shared_ptr<void> tensor = FilledPages(largest);
  const std::shared_ptr<void> copy = FilledPages(over_socket || in_place ? 1 : largest);
  auto* const data = static_cast<char*>(tensor.get());
  const auto max = [fd](double own) -> absl::StatusOr<double> {
    double other = own;
    Exchange(fd, reinterpret_cast<char*>(&other), sizeof other);
    return std::max(own, other);
  };

  for (const size_t size : options.sizes) {
    const auto repeat = [&](int64_t times) {
      for (int64_t i = 0; i < times; ++i) {
        if (over_socket) {
          Exchange(fd, data, size);
        } else if (in_place) {
          Combine({.dtype = DType::kInt32}, data, data, data, size / 4);
        } else {
          std::memcpy(copy.get(), data, size);
          asm volatile(""
                       :
                       : "r"(copy.get())
                       : "memory");  // Keeps the compiler from merging copies.
        }
      }
      return absl::OkStatus();
    };
    max(0).IgnoreError();  // Both sides start together.
    const double seconds = *TimeCalls(options.seconds, repeat, max);
    if (prints) std::printf("{\"size\":%zu,\"time_us\":%g}\n", size, seconds * 1e6);
  }
}

}  // namespace
}  // namespace ringmend

int main(int argc, char** argv) {
  const ringmend::BenchOptions options = ringmend::ParseBenchFlags(argc, argv);
  const auto [client, server] = ringmend::ConnectedSockets();
  const std::jthread other(ringmend::RunSide, options, server.get(), false);
  ringmend::RunSide(options, client.get(), true);
}
