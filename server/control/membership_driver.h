// Connects a worker's Membership state machine to the network. Under on-failure=continue, this is
// where a loss aborts the attempt that is running: see AfterEvent.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "collectives/base/waiter.h"
#include "health/membership/membership.h"
#include "server/control/messenger.h"
#include "server/control/prober.h"

namespace ringmend {

PeerInfo PeerInfoOf(const Member& member);
PeerTable PeersOf(const View& view);
Members MembersOf(const View& view);

// Thread-safe.
class MembershipDriver {
 public:
  // `peers` is what ControlPlane::Join returned. If `self` is not in it, this worker is a learner.
  // `wake` is called, with no lock held, when a waiting call should ask the state machine again.
  MembershipDriver(const Settings& settings, Prober& prober, Messenger& messenger,
                   const PeerInfo& self, const PeerTable& peers, std::function<void()> wake);

  void OnMessage(const MembershipMessage& message);
  void OnLost(const Loss& loss);
  void OnTick();
  void Leave(const LeaveRequest& request);
  // After Leave: waits until no one needs this worker's vote, which the state machine bounds, or
  // until Ctrl-C.
  void AwaitExit();

  // Runs `event` on the state machine under the lock, and then carries out what follows from it.
  template <typename Event>
  auto Use(Event event) {
    const MutexLock lock(mutex_);
    const absl::Cleanup after = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { AfterEvent(); };
    return event(membership_);
  }

  // Aborts `waiter` once no more calls may run in `epoch`. It replaces the waiter given before.
  void AbortWhenOver(Epoch epoch, std::shared_ptr<Waiter> waiter);

  ViewPtr view();
  // ABORTED if this worker is out of the job without having asked to leave, and otherwise OK.
  absl::Status eviction();

 private:
  void AfterEvent() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void LogLosses(const View& view) const;

  const Settings& settings_;
  Prober& prober_;
  Messenger& messenger_;
  const std::function<void()> wake_;

  Mutex mutex_;
  std::condition_variable_any may_exit_;
  Membership membership_ ABSL_GUARDED_BY(mutex_);
  Epoch waiter_epoch_ ABSL_GUARDED_BY(mutex_){};
  std::shared_ptr<Waiter> waiter_ ABSL_GUARDED_BY(mutex_);
  absl::Status eviction_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
