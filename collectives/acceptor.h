// A thread that accepts connections on a listening socket, reads each one's LinkHello, and passes
// on those whose hello has the right secret.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <thread>

#include "collectives/base/fd.h"
#include "collectives/base/waiter.h"
#include "collectives/link.h"

namespace ringmend {

class Acceptor {
 public:
  // Runs on the acceptor's thread. `attached` is the file descriptor sent with the hello, if any.
  using Handler = std::function<void(const LinkHello& hello, Fd socket, Fd attached)>;

  Acceptor(Fd listener, const Secret& secret, Handler handler);
  ~Acceptor();

 private:
  struct PendingConnection {
    Fd socket;
    LinkHello hello;
    size_t received = 0;
    std::deque<Fd> attached;
  };

  void Serve();
  void Accept();
  // Reads more of the hello. Returns true once the connection has been passed on or rejected.
  bool ReadHello(PendingConnection& connection);

  const Fd listener_;
  const Secret secret_;
  const Handler handler_;
  std::list<PendingConnection> pending_;
  Waiter waiter_;
  std::thread thread_;
};

}  // namespace ringmend
