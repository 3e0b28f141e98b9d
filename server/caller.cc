#include "server/caller.h"

#include "absl/time/clock.h"
#include "collectives/waiter.h"
#include "server/access.h"

namespace ringmend {

Caller::Attempt::Attempt(Caller& owner, std::string to, absl::Duration limit)
    : caller(owner), address(std::move(to)), stub(owner.StubFor(address)) {
  Sign(caller.settings_, context);
  if (limit != absl::InfiniteDuration()) {
    context.set_deadline(
        gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                     gpr_time_from_nanos(absl::ToInt64Nanoseconds(limit), GPR_TIMESPAN)));
  }
  caller.attempts_.insert(this);
}

void Caller::Attempt::Done(bool /*ok*/) {
  const std::unique_ptr<Attempt> self(this);
  {
    const std::lock_guard lock(caller.mutex_);
    caller.attempts_.erase(this);
    // A channel that has failed waits before it connects again, and a new one does not.
    const auto line = caller.lines_.find(address);
    if (!status.ok() && line != caller.lines_.end() && line->second.stub == stub) {
      caller.lines_.erase(line);
    }
  }
  caller.gate_.Pass([this] { Report(); });
}

void Caller::HangUp(const std::string& address) {
  const std::lock_guard lock(mutex_);
  for (Attempt* attempt : attempts_) {
    if (attempt->address == address) attempt->context.TryCancel();
  }
  lines_.erase(address);
}

void Caller::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  for (Attempt* attempt : attempts_) attempt->context.TryCancel();
  lines_.clear();
}

std::shared_ptr<Caller::Stub> Caller::StubFor(const std::string& address) {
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
