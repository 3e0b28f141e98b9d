#include "server/rpc/peer_client.h"

#include "absl/time/clock.h"
#include "collectives/base/waiter.h"
#include "server/rpc/access.h"

namespace ringmend {

PeerClient::Attempt::Attempt(PeerClient& owner, std::string to, absl::Duration limit)
    : client(owner), address(std::move(to)), stub(owner.StubFor(address)) {
  Sign(client.settings_, context);
  if (limit != absl::InfiniteDuration()) {
    context.set_deadline(
        gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                     gpr_time_from_nanos(absl::ToInt64Nanoseconds(limit), GPR_TIMESPAN)));
  }
  client.attempts_.insert(this);
}

void PeerClient::Attempt::Done(bool /*ok*/) {
  const std::unique_ptr<Attempt> self(this);
  {
    const std::lock_guard lock(client.mutex_);
    client.attempts_.erase(this);
    // A channel that has failed waits before it connects again, and a new one does not.
    const auto line = client.lines_.find(address);
    if (!status.ok() && line != client.lines_.end() && line->second.stub == stub) {
      client.lines_.erase(line);
    }
  }
  client.guard_.Pass([this] { Report(); });
}

void PeerClient::HangUp(const std::string& address) {
  const std::lock_guard lock(mutex_);
  for (Attempt* attempt : attempts_) {
    if (attempt->address == address) attempt->context.TryCancel();
  }
  lines_.erase(address);
}

void PeerClient::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  for (Attempt* attempt : attempts_) attempt->context.TryCancel();
  lines_.clear();
}

std::shared_ptr<PeerClient::Stub> PeerClient::StubFor(const std::string& address) {
  const absl::Duration now = Uptime();
  const absl::Duration longest_idle = 4 * settings_.failure_timeout;
  Line& line = lines_[address];
  line.used = now;
  if (!line.stub) line.stub = v1::Peer::NewStub(MakeChannel(settings_, address));
  if (now >= next_sweep_) {
    std::erase_if(lines_,
                  [&](const auto& entry) { return now - entry.second.used > longest_idle; });
    next_sweep_ = now + longest_idle;
  }
  return line.stub;
}

}  // namespace ringmend
