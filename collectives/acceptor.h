// A thread that accepts connections on a listening socket, reads each one's LinkHello, and admits
// those whose hello has the right secret. No connection can hold up another.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <thread>

#include "collectives/base/fd.h"
#include "collectives/base/waiter.h"
#include "collectives/link.h"

namespace ringmend {

class Acceptor {
 public:
  // A transport's side of a connection that has not been admitted yet. Its methods run on the
  // acceptor's thread, and must not block.
  class Candidate {
   public:
    virtual ~Candidate() = default;

    // What Receive is waiting for.
    virtual pollfd Awaited() const = 0;
    // Like ReceiveSome. It is called only when what it awaits is ready.
    virtual std::optional<size_t> Receive(MutableBytes out) = 0;
    // Makes the connection a link. It is the last call.
    virtual void Admit(const LinkHello& hello) = 0;
  };
  using CandidateFactory = std::function<std::unique_ptr<Candidate>(Fd socket)>;

  Acceptor(Fd listener, const Secret& secret, CandidateFactory new_candidate);
  ~Acceptor();

 private:
  struct PendingConnection {
    std::unique_ptr<Candidate> candidate;
    LinkHello hello;
    size_t received = 0;
  };

  void Serve();
  void Accept();
  // Reads more of the hello. Returns true once the connection has been admitted or rejected.
  bool ReadHello(PendingConnection& connection);

  const Fd listener_;
  const Secret secret_;
  const CandidateFactory new_candidate_;
  std::list<PendingConnection> pending_;
  Waiter waiter_;
  std::thread thread_;
};

}  // namespace ringmend
