// What a ProcessGroup does when a call meets a lost or late member: the `on-failure` setting.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "collectives/base/errors.h"
#include "collectives/base/waiter.h"
#include "collectives/communicator.h"
#include "server/control/membership_driver.h"

namespace ringmend {

// What a policy may do to the whole job. The Worker implements it.
class JobControl {
 public:
  // Takes this rank out of the job, and tells the others `reason`.
  virtual void LeaveJob(const std::string& reason) = 0;
  // Aborts all of this rank's groups with `cause`. It tells no one.
  virtual void AbortLocalGroups(const absl::Status& cause) = 0;

 protected:
  ~JobControl() = default;
};

// A peer also closes its links when it hears of a failure elsewhere, so a broken link does not show
// that the peer is the culprit. This waits for the real cause, which ends the sleep in `waiter`. If
// it returns OK, the peer is alive and the link itself has failed.
inline absl::Status AwaitCauseOfLinkFailure(int peer, const Settings& settings, Prober& prober,
                                            Waiter& waiter) {
  prober.Suspect(Rank{peer});
  const absl::Duration deadline = Uptime() + 3 * settings.failure_timeout;
  while (Uptime() < deadline) {
    waiter.Restart();
    RINGMEND_TRY(waiter.Sleep());
  }
  return absl::OkStatus();
}

// It belongs to one group. AbortPolicy and ContinuePolicy implement it.
class FailurePolicy {
 public:
  virtual ~FailurePolicy() = default;

  // Whether the group outlives the loss of a member.
  virtual bool continues() const { return false; }
  // Why a send or receive with `peer` cannot go on, if the group itself can.
  virtual std::optional<Absence> AbsenceOf(const PeerInfo& /*peer*/) const { return std::nullopt; }

  // INVALID_ARGUMENT for a call that cannot begin under this policy.
  virtual absl::Status CheckSupported(const Call& /*call*/) const { return absl::OkStatus(); }
  // Runs a collective to its outcome, and tells the group through MarkCompleted when it has one.
  // It is called for one call at a time.
  virtual absl::Status Run(const Call& call, Pager* pager) = 0;
  // Runs before each sleep of the group's waiter. An error ends the wait.
  virtual absl::Status CheckWait(absl::Duration /*waited*/) { return absl::OkStatus(); }

  // Ends the group because of a failure seen on this rank, sees to it that the other members find
  // out, and returns the group's first cause. Any thread may call it.
  virtual absl::Status Fail(const absl::Status& failure) = 0;
  // If `failure` is a broken link, finds out what broke it, sleeping in `waiter`, and returns that.
  virtual absl::Status Diagnose(const absl::Status& failure, Waiter& waiter) = 0;
  // Runs just before the group is first aborted, on the thread that aborts it.
  virtual void OnAbort(const absl::Status& /*cause*/) {}
  // The error for collectives that begin after the group has been aborted with `cause`.
  virtual absl::Status ErrorAfterAbort(const absl::Status& cause) const { return cause; }
};

}  // namespace ringmend
