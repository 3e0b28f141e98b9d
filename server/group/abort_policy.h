// on-failure=abort: a call runs once, and the group's first failure ends it on every member.
#pragma once

#include "server/control/prober.h"
#include "server/group/closed_groups.h"
#include "server/group/process_group.h"

namespace ringmend {

class AbortPolicy final : public FailurePolicy {
 public:
  AbortPolicy(ProcessGroup& group, const Settings& settings, Prober& prober,
              const ClosedGroups& closed_groups, JobControl& job)
      : group_(group),
        settings_(settings),
        prober_(prober),
        closed_groups_(closed_groups),
        job_(job) {}

  absl::Status Run(const Call& call, Pager* pager) override;
  absl::Status CheckWait(absl::Duration waited) override;
  absl::Status Fail(const absl::Status& failure) override;
  absl::Status Diagnose(const absl::Status& failure, Waiter& waiter) override;
  void OnAbort(const absl::Status& cause) override;
  absl::Status ErrorAfterAbort(const absl::Status& cause) const override;

 private:
  // Otherwise this is one subgroup of a job that goes on.
  bool JobAborts() const { return settings_.on_failure == OnFailure::kAbort; }

  ProcessGroup& group_;
  const Settings& settings_;
  Prober& prober_;
  const ClosedGroups& closed_groups_;
  JobControl& job_;

  mutable Mutex mutex_;
  // Names a member that had closed the group before it was aborted, if one had.
  absl::Status closed_first_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
