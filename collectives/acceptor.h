// A thread that takes connections on a socket, and passes on those that know the secret.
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
  // Runs on the acceptor's thread. `attached` is the file that came with the hello, if one did.
  using Welcome = std::function<void(const LinkHello& hello, Fd socket, Fd attached)>;

  Acceptor(Fd listener, const Secret& secret, Welcome welcome);
  ~Acceptor();

 private:
  struct Stranger {
    Fd socket;
    LinkHello hello;
    size_t received = 0;
    std::deque<Fd> attached;
  };

  void Serve();
  void Accept();
  // Whether it is dealt with.
  bool Hear(Stranger& stranger);

  const Fd listener_;
  const Secret secret_;
  const Welcome welcome_;
  std::list<Stranger> strangers_;
  Waiter waiter_;
  std::thread thread_;
};

}  // namespace ringmend
