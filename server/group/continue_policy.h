// The job's one group under on-failure=continue: a call that meets a loss runs again among the
// survivors.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "collectives/base/waiter.h"
#include "collectives/host/host_communicator.h"
#include "collectives/host/undo_log.h"
#include "collectives/nccl/gpu_staging_buffer.h"
#include "server/control/membership_driver.h"
#include "server/group/call_timeout.h"
#include "server/group/process_group.h"

namespace ringmend {

class MendingTeam final : public ProcessGroup {
 public:
  explicit MendingTeam(Site& site);

  GroupId id() const override { return {}; }
  // Those of the last call.
  Members members() const override;
  absl::StatusOr<Outcome> Perform(const Call& call, Pager* pager) override;
  absl::Status WarmUp() override;
  // The council must then be told to leave.
  void Abort(const absl::Status& cause) override { waiter_.Abort(cause); }
  void Wake() override {}
  // Also waits until the others need this worker's vote no more.
  void Disband() override;
  Sequence begun() const override { return begun_.load(std::memory_order_relaxed); }
  Sequence completed() const override { return completed_.load(std::memory_order_relaxed); }
  std::string Pending() const override;

  MembershipDriver& membership() { return membership_; }

 private:
  // The links of one epoch. They stay open until the next is decided, so that a link that breaks
  // always says something about its peer.
  struct EpochCommunicators {
    ViewPtr view;
    Members members;
    std::shared_ptr<Waiter> waiter;
    std::unique_ptr<HostCommunicator> host;
    std::unique_ptr<NcclCommunicator> gpu;  // From the first GPU call on.
  };

  // What lasts through the attempts at one call.
  struct PendingCall {
    const Call& call;
    Pager* pager = nullptr;
    CallTimeout patience;
    absl::Duration waited_before;  // In earlier attempts.
    absl::Duration waited;
    bool touched = false;  // The outputs may differ from the snapshot.
    // Set if the last attempt ran as an empty call, with the ranks that the call had counted on.
    std::optional<std::vector<int>> missing;
  };

  absl::Status Refusal(const Call& call) const;
  absl::StatusOr<Outcome> Pursue(PendingCall& pending);
  absl::Status Enter(const ViewPtr& view);
  void EndTerm();
  absl::Status Attempt(PendingCall& pending, const Step& step);
  absl::Status Exchange(PendingCall& pending, uint64_t number);
  absl::Status ExchangeOnGpu(const Call& call, uint64_t number);
  absl::Status DeliverOnGpu(const PendingCall& pending);
  absl::Status Reconcile(PendingCall& pending, uint64_t number, const absl::Status& mismatch);
  absl::Status Report(const absl::Status& failure, Epoch epoch);
  absl::Status RollBack(PendingCall& pending);
  absl::StatusOr<Outcome> Conclude(PendingCall& pending, const Step& step);
  void NoteMembers(const ViewPtr& view);
  absl::Status Quit(const absl::Status& cause);
  absl::Status Oversee(absl::Duration waited);

  // In team_sync.cc.
  absl::Status Sync(PendingCall& pending, uint64_t number,
                    std::optional<std::vector<Member>>& admitted);
  absl::Status Donate(const PendingCall& pending, const Member& applicant);
  absl::Status AwaitState(PendingCall& pending);
  absl::Status ReceiveState(const PendingCall& pending, Peer donor);

  Site& site_;
  Waiter waiter_;  // Between attempts. Its abort is the group's.
  MembershipDriver membership_;
  std::atomic<Sequence> begun_{};
  std::atomic<Sequence> completed_{};
  std::atomic<Verb> verb_{};

  mutable std::mutex members_mutex_;
  Members members_;  // Written under both locks.

  std::mutex running_;  // Held through a call. Guards the rest.
  bool admitted_;
  ViewPtr last_view_;  // Of the last call that committed.
  std::optional<EpochCommunicators> communicators_;
  PendingCall* pending_ = nullptr;
  UndoLog undo_log_;
  GpuStagingBuffer gpu_stage_;
};

}  // namespace ringmend
