// Both ends of a real link, within one process.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <memory>
#include <random>
#include <string>
#include <utility>

#include "collectives/shm/shm.h"
#include "collectives/tcp/tcp.h"
#include "tests/support/certificates.h"

namespace ringmend::test {

enum class LinkKind : uint8_t { kShm, kTcp, kFragmenting, kTls, kFragmentingTls };
using LinkPair = std::array<std::unique_ptr<Link>, 2>;

// Moves a random number of bytes at a time, so that elements and headers are split everywhere.
class FragmentingLink final : public Link {
 public:
  FragmentingLink(std::unique_ptr<Link> link, unsigned seed)
      : link_(std::move(link)), random_(seed) {}

  size_t Write(Bytes bytes) override { return link_->Write(bytes.first(Some(bytes.size()))); }
  Bytes Peek(size_t most) override { return link_->Peek(Some(most)); }
  bool Consume(size_t size) override { return link_->Consume(size); }
  bool Broken() override { return link_->Broken(); }
  std::optional<pollfd> Arm(Interest interest) override { return link_->Arm(interest); }
  void Disarm() override { link_->Disarm(); }

 private:
  size_t Some(size_t most) {
    const size_t bound = random_() % 2 == 0 ? 20 : 200'000;
    return std::min<size_t>(most, 1 + random_() % bound);
  }

  const std::unique_ptr<Link> link_;
  std::minstd_rand random_;
};

inline std::string NewSocketName() {
  static std::atomic<int> count = 0;
  return "@ringmend-test-" + std::to_string(getpid()) + "-" + std::to_string(++count);
}

inline LinkPair NewLinkPair(LinkKind kind) {
  const LinkHello hello{.secret = {1, 2, 3}};
  std::promise<std::unique_ptr<Link>> accepted;
  const LinkSink sink = [&](const LinkHello&, std::unique_ptr<Link> link) {
    accepted.set_value(std::move(link));
  };
  LinkPair pair;
  if (kind == LinkKind::kShm || kind == LinkKind::kFragmenting) {
    const std::string name = NewSocketName();
    const std::unique_ptr<Acceptor> acceptor = ListenShm(name, hello.secret, sink).value();
    pair = {DialShm(name, hello).value(), accepted.get_future().get()};
  } else {
    auto tls = kind == LinkKind::kTcp ? nullptr : TlsContext::Create(UsualCertificate()).value();
    TlsServer server;
    if (tls) server.context = [&] { return tls; };
    const TcpListener listener = ListenTcp("127.0.0.1", hello.secret, sink, server).value();
    Waiter waiter;
    pair = {DialTcp({"127.0.0.1", listener.port, tls}, hello, absl::Seconds(30), waiter).value(),
            accepted.get_future().get()};
  }
  if (kind != LinkKind::kFragmenting && kind != LinkKind::kFragmentingTls) return pair;
  return {std::make_unique<FragmentingLink>(std::move(pair[0]), 1),
          std::make_unique<FragmentingLink>(std::move(pair[1]), 2)};
}

}  // namespace ringmend::test
