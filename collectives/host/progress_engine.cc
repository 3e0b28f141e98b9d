#include "collectives/host/progress_engine.h"

#include <sched.h>

#include <algorithm>

namespace ringmend {
namespace {

// Longer than it takes to wake a peer, or two ranks would take turns at falling asleep.
constexpr absl::Duration kSpinTime = absl::Microseconds(300);
// After this, each spin offers the core to others: the peer may have been woken onto it.
constexpr absl::Duration kGreedyTime = absl::Microseconds(5);
constexpr int kTurnsPerClockRead = 8;

void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

bool ProgressEngine::Flush(const Peer& peer) {
  if (peer.link->Flushed()) return true;
  Add(peer, {.flush = true});
  return false;
}

void ProgressEngine::Add(const Peer& peer, Interest interest) {
  const auto same = std::ranges::find(wants_, peer.link, [](const Want& w) { return w.peer.link; });
  Interest& wanted = (same != wants_.end() ? *same : wants_.emplace_back(Want{peer})).interest;
  wanted = {wanted.read || interest.read, wanted.write || interest.write,
            wanted.flush || interest.flush, wanted.tray || interest.tray};
}

bool ProgressEngine::Spin(Stall& stall) {
  if (!may_spin_ || stall.spun) return false;
  if (stall.turns == 0 &&
      !std::ranges::all_of(wants_, [](const Want& w) { return w.peer.link->RewardsSpinning(); })) {
    stall.spun = true;
    return false;
  }
  Relax();
  if (++stall.turns % kTurnsPerClockRead != 0) return true;
  if (stall.turns == kTurnsPerClockRead) stall.since = Uptime();
  const absl::Duration spent = Uptime() - stall.since;
  if (spent > kGreedyTime) sched_yield();
  stall.spun = spent > kSpinTime;
  return true;
}

absl::Status ProgressEngine::Idle(Stall& stall) {
  if (Spin(stall)) return absl::OkStatus();
  for (const Want& want : wants_) {
    if (!want.peer.link->Broken()) continue;
    // One more turn takes whatever the peer sent before it went.
    if (stall.broken == want.peer.link) return LinkFailure(want.peer.rank, "the link broke");
    stall.broken = want.peer.link;
    return absl::OkStatus();
  }
  return Sleep();
}

absl::Status ProgressEngine::Sleep() {
  fds_.clear();
  size_t armed = 0;
  for (bool ready = false; !ready && armed < wants_.size(); ++armed) {
    const std::optional<pollfd> fd = wants_[armed].peer.link->Arm(wants_[armed].interest);
    if (fd) fds_.push_back(*fd);
    ready = !fd;
  }
  const bool blocked = !wants_.empty() && fds_.size() == wants_.size();
  const absl::Duration before = Uptime();
  absl::Status status = blocked ? waiter_.Sleep(fds_) : absl::OkStatus();
  const int64_t slept = absl::ToInt64Nanoseconds(Uptime() - before);
  for (size_t i = 0; i < armed; ++i) {
    Link& link = *wants_[i].peer.link;
    link.Disarm();
    if (link.slept != nullptr) link.slept->fetch_add(slept, std::memory_order_relaxed);
  }
  return status;
}

}  // namespace ringmend
