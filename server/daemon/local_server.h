// A daemon's Unix socket, with a thread for each connection. See proto/ringmend/v1/local.proto.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "collectives/base/fd.h"
#include "collectives/base/message_socket.h"
#include "collectives/base/waiter.h"
#include "server/daemon/gpu_import.h"
#include "server/daemon/trainer_seat.h"

namespace ringmend {

class LocalServer {
 public:
  // `name` is a path or "@NAME". A file that an earlier daemon left is replaced; a live one is not.
  static absl::StatusOr<std::unique_ptr<LocalServer>> Start(const std::string& name,
                                                            TrainerSeat& seat);
  // Waits for its threads, so any call that they run must have been aborted.
  ~LocalServer();

 private:
  struct Connection {
    explicit Connection(Fd socket) : messages(std::move(socket)) {}

    MessageSocket messages;
    Waiter waiter{Waiter::Background()};
    std::atomic<bool> over = false;
    std::thread thread;
  };

  LocalServer(std::string name, Fd listener, TrainerSeat& seat);
  void Accept();
  void Serve(Connection& connection);
  void Drop(Connection& connection, const absl::Status& cause);
  void ServeTrainer(Connection& connection);

  const std::string name_;
  const Fd listener_;
  TrainerSeat& seat_;
  GpuImports gpu_imports_;
  uint64_t key_ = 0;
  Waiter waiter_;
  std::list<Connection> connections_;  // For the accepting thread alone, until it has ended.
  std::thread thread_;
};

}  // namespace ringmend
