// Accepts TCP connections on behalf of a server that cannot be left to do it: gRPC 1.51 stops
// accepting for good after one failed accept(), and Debian's Prometheus library lacks IPv6.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/base/fd.h"

namespace ringmend {

class TcpAcceptor {
 public:
  // Runs on the acceptor's thread, and must close `socket`, which does not block. It only borrows
  // `listener`, on which that was accepted.
  using Handler = std::function<void(int listener, int socket)>;

  // Binds `port` on those of the numeric `hosts` that this machine has. A wildcard stands for both
  // IPv4 and IPv6. Errors call the address `name`, and the log uses `rank`.
  static absl::StatusOr<std::unique_ptr<TcpAcceptor>> Bind(const std::vector<std::string>& hosts,
                                                           int port, std::string name, int rank);
  ~TcpAcceptor();

  // Connections are refused until this is called.
  absl::Status Start(Handler handler);

 private:
  TcpAcceptor(std::string name, int rank) : name_(std::move(name)), rank_(rank) {}
  void Run(const Handler& handler);

  const std::string name_;
  const int rank_;
  std::vector<Fd> listeners_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace ringmend
