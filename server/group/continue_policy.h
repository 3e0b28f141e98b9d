// on-failure=continue: a call that meets a worker loss runs again among the survivors. PendingCall
// makes every decision, and this class performs its actions.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "collectives/host/undo_log.h"
#include "collectives/nccl/gpu_staging_buffer.h"
#include "health/membership/pending_call.h"
#include "server/group/closed_groups.h"
#include "server/group/process_group.h"
#include "server/group/state_sync.h"

namespace ringmend {

class ContinuePolicy final : public FailurePolicy {
 public:
  ContinuePolicy(ProcessGroup& group, const Settings& settings, MembershipDriver& membership,
                 Prober& prober, ConnectionManager& connections, const ClosedGroups& closed_groups,
                 JobControl& job);

  bool continues() const override { return true; }
  std::optional<Absence> AbsenceOf(const PeerInfo& peer) const override {
    return membership_.AbsenceOf(peer);
  }
  absl::Status CheckSupported(const Call& call) const override;
  absl::Status Run(const Call& call, Pager* pager) override;
  absl::Status Fail(const absl::Status& failure) override;
  absl::Status Diagnose(const absl::Status& failure, Waiter& waiter) override;
  void OnAbort(const absl::Status& cause) override;

 private:
  absl::Status Perform(PendingCall::Action action, PendingCall& pending, const Call& call,
                       Pager* pager);
  absl::Status OpenLinks(const ViewPtr& view);
  absl::Status Exchange(PendingCall& pending, const Call& call, Pager* pager);
  absl::Status Reconcile(PendingCall& pending);
  absl::Status DeliverResult(const PendingCall& pending, const Call& call, Pager* pager);
  void AdoptView(const ViewPtr& view);
  absl::Status CheckEpochWait(absl::Duration waited);
  bool RemoveClosedMember();
  absl::Status Suspension() const;
  bool IsWorld() const { return group_.id() == kWorldGroup; }
  // The state machine counts the job's warm-up as call 1, and the group counts it as call 0.
  uint64_t NumberOf(const PendingCall& pending) const {
    return static_cast<uint64_t>(pending.step().call) - (IsWorld() ? 1 : 0);
  }

  ProcessGroup& group_;
  const Settings& settings_;
  MembershipDriver& membership_;
  Prober& prober_;
  ConnectionManager& connections_;
  const ClosedGroups& closed_groups_;
  JobControl& job_;
  std::atomic<bool> admitted_;  // False on a replacement until its first sync has committed.

  // The rest belong to the thread that runs a collective.
  ViewPtr committed_view_;  // Of the last call that committed.
  // The epoch of the group's communicators, and their waiter. They stay open until the next epoch
  // is decided, so that a link that breaks before then always says something about its peer.
  std::optional<Epoch> open_epoch_;
  std::shared_ptr<Waiter> epoch_waiter_;
  absl::Duration waited_before_;  // By the current call, in its earlier attempts.
  absl::Duration waited_;
  bool awaits_state_ = false;  // The current call is a sync that has to admit this rank.
  UndoLog undo_log_;
  bool saves_while_running_ = false;  // The next exchange has to fill the undo log.
  GpuStagingBuffer gpu_staging_;
  StateSync state_sync_{settings_, membership_, connections_, undo_log_};
};

}  // namespace ringmend
