#include "server/group/match_links.h"

#include <atomic>
#include <string_view>

#include "collectives/base/socket.h"
#include "collectives/base/spinner.h"

namespace ringmend {

class MatchLinks::Connection {
 public:
  struct Message {
    int32_t accepts = 0;
    int32_t tag = 0;
    uint64_t ticket = 0;
  };

  Connection(std::unique_ptr<Link> link, int peer, Channel channel)
      : link_(std::move(link)), peer_(peer), channel_(channel) {}

  Link& link() { return *link_; }
  bool broken() const { return broken_; }

  // False if the link took none of it.
  bool Write(const Message& message) {
    if (is_stalled_) return false;
    const size_t written = link_->Write(BytesIn(message));
    // A tcp link would have to be given this message again, and it goes another way instead.
    is_stalled_ = written == 0 && std::string_view(link_->kind()) == "tcp";
    // The few messages that can be pending never fill a socket.
    if (written > 0 && written < sizeof message) broken_ = true;
    return written > 0;
  }

  void ReadInto(MatchQueue& matches) {
    // What the peer sent before the link broke can still be read.
    const bool ended = link_->Broken();
    while ((received_ += link_->Read(WritableBytesIn(next_).subspan(received_))) == sizeof next_) {
      received_ = 0;
      const auto kind =
          next_.accepts != 0 ? Envelope::Kind::kSendAccept : Envelope::Kind::kSendOffer;
      matches.Deliver({peer_, {kind, channel_, next_.tag, next_.ticket}});
    }
    if (!ended) return;
    broken_ = true;
    matches.wait_queue().Wake();
  }

 private:
  const std::unique_ptr<Link> link_;
  const int peer_;
  const Channel channel_;
  Message next_;
  size_t received_ = 0;  // Bytes of `next_`.
  bool is_stalled_ = false;
  std::atomic<bool> broken_ = false;
};

std::shared_ptr<MatchLinks::Connection> MatchLinks::Add(std::unique_ptr<Link> link, int peer,
                                                        Channel channel) {
  auto connection = std::make_shared<Connection>(std::move(link), peer, channel);
  {
    const MutexLock lock(mutex_);
    connections_.push_back(connection);
  }
  matches_.wait_queue().Wake();  // The thread that sleeps on the links must include this one.
  return connection;
}

void MatchLinks::Post(Connection* connection, Rank peer, const Envelope& envelope) {
  if (connection != nullptr && !connection->broken()) {
    const MutexLock lock(mutex_);
    const bool accepts = envelope.kind == Envelope::Kind::kSendAccept;
    if (connection->Write({accepts ? 1 : 0, envelope.tag, envelope.ticket})) return;
  }
  messenger_.PostReliably(peer, envelope);
}

bool MatchLinks::IsBroken(const Connection& connection) { return connection.broken(); }

absl::Status MatchLinks::Await(absl::FunctionRef<bool()> ready) {
  for (Spinner spinner;;) {
    const bool spins = Receive();
    if (ready()) return absl::OkStatus();
    if (!spins || !spinner.Spin()) break;
  }
  Waiter waiter;
  absl::Status status;
  bool slept_on_links = false;
  {
    const WaitQueue::Registration registration(matches_.wait_queue(), waiter);
    while (status.ok()) {
      Receive();
      if (ready()) break;
      status = Sleep(waiter, slept_on_links);
    }
  }
  if (slept_on_links) matches_.wait_queue().Wake();  // Another thread must take this one's place.
  return status;
}

bool MatchLinks::Receive() {
  bool spins = false;
  const MutexLock lock(mutex_);
  std::erase_if(connections_, [&](const std::weak_ptr<Connection>& entry) {
    const std::shared_ptr<Connection> connection = entry.lock();
    if (!connection || connection->broken()) return true;
    connection->ReadInto(matches_);
    spins |= connection->link().RewardsSpinning();
    return false;
  });
  return spins;
}

absl::Status MatchLinks::Sleep(Waiter& waiter, bool& slept_on_links) {
  std::vector<std::shared_ptr<Connection>> armed;
  std::vector<pollfd> fds;
  {
    const MutexLock lock(mutex_);
    for (size_t i = 0; !armed_ && i < connections_.size(); ++i) {
      std::shared_ptr<Connection> connection = connections_[i].lock();
      if (!connection) continue;
      if (const std::optional<pollfd> fd = connection->link().Arm({.read = true}))
        fds.push_back(*fd);
      armed.push_back(std::move(connection));
    }
    armed_ |= !armed.empty();
  }
  absl::Status status = fds.size() == armed.size() ? waiter.Sleep(fds) : absl::OkStatus();
  if (armed.empty()) return status;
  slept_on_links = true;
  const MutexLock lock(mutex_);
  for (const std::shared_ptr<Connection>& connection : armed) connection->link().Disarm();
  armed_ = false;
  return status;
}

}  // namespace ringmend
