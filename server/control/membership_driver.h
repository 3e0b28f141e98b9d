// Drives a worker's Membership over Control. Under on-failure=continue, this is where a verdict
// becomes an abort.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "collectives/base/waiter.h"
#include "health/membership/membership.h"
#include "ringmend/outcome.h"
#include "server/config/settings.h"
#include "server/control/control.h"

namespace ringmend {

// The reason of a rank that has simply come to its end.
inline constexpr char kFinished[] = "it has finished";

PeerInfo PeerInfoOf(const Member& member);
std::vector<PeerInfo> PeersOf(const View& view);
Members MembersOf(const View& view);

// Thread-safe. Its thread gives the machine its ticks.
class MembershipDriver {
 public:
  // `table` is what Control::Join returned. If `self` is not in it, this worker is a replacement.
  // `bell` is nudged when a waiting call should ask the machine again.
  MembershipDriver(const Settings& settings, Control& control, const PeerInfo& self,
                   const std::vector<PeerInfo>& table, Waiter& bell);
  ~MembershipDriver() { Stop(); }

  void OnLetter(const std::string& letter);
  void OnLost(Rank rank, const absl::Status& cause);
  void Leave(const std::string& reason);
  // After Leave: waits until no one needs this worker's vote, which the machine bounds, or until
  // the thread is interrupted.
  void AwaitGone();
  // From now on it does not use Control.
  void Stop();

  // Runs `event` on the machine, and then carries out what follows from it.
  template <typename Event>
  auto Use(Event event) {
    const std::lock_guard lock(mutex_);
    const absl::Cleanup settle = [this] { Settle(); };
    return event(machine_);
  }

  // Aborts `waiter` once no more work may be done in `epoch`. It replaces the waiter before.
  void Guard(Epoch epoch, std::shared_ptr<Waiter> waiter);

  // ABORTED if this worker is out of the job without having asked to leave, and otherwise OK.
  absl::Status eviction();

 private:
  void RunTicks();
  // These need the lock.
  void Settle();
  void Announce(const View& view) const;

  const Settings& settings_;
  Control& control_;
  Waiter& bell_;

  std::mutex mutex_;
  std::condition_variable ended_;  // It is gone, or stopped.
  Membership machine_;
  Epoch guarded_epoch_{};
  std::shared_ptr<Waiter> guarded_;
  absl::Status eviction_;
  bool leaving_ = false;
  bool stopped_ = false;

  std::thread ticker_;
};

}  // namespace ringmend
