#include "server/rpc/peer_client.h"

#include "collectives/base/waiter.h"
#include "server/rpc/access.h"

namespace ringmend {

void PeerClient::Register(PendingRpc& rpc, absl::Duration limit) {
  rpc.stub = StubFor(rpc.address);
  Sign(settings_, rpc.context);
  if (limit != absl::InfiniteDuration()) rpc.context.set_deadline(DeadlineIn(limit));
  rpcs_.insert(&rpc);
}

void PeerClient::PendingRpc::Done(bool /*ok*/) {
  const std::unique_ptr<PendingRpc> self(this);
  {
    const MutexLock lock(client.mutex_);
    client.rpcs_.erase(this);
    // Drop a channel that has failed: it would back off before reconnecting, and a new one does
    // not.
    const auto connection = client.connections_.find(address);
    if (!status.ok() && connection != client.connections_.end() &&
        connection->second.stub == stub) {
      client.connections_.erase(connection);
    }
  }
  client.guard_.RunIfOpen([this] { RunCallback(); });
}

void PeerClient::Disconnect(const std::string& address) {
  const MutexLock lock(mutex_);
  for (PendingRpc* rpc : rpcs_) {
    if (rpc->address == address) rpc->context.TryCancel();
  }
  connections_.erase(address);
}

void PeerClient::Close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  for (PendingRpc* rpc : rpcs_) rpc->context.TryCancel();
  connections_.clear();
}

std::shared_ptr<PeerClient::Stub> PeerClient::StubFor(const std::string& address) {
  const absl::Duration now = Uptime();
  const absl::Duration longest_idle = 4 * settings_.failure_timeout;
  Connection& connection = connections_[address];
  connection.used = now;
  if (!connection.stub) connection.stub = v1::Peer::NewStub(MakeChannel(settings_, address));
  if (now >= next_sweep_) {
    std::erase_if(connections_,
                  [&](const auto& entry) { return now - entry.second.used > longest_idle; });
    next_sweep_ = now + longest_idle;
  }
  return connection.stub;
}

}  // namespace ringmend
