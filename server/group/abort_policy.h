// A group under on-failure=abort: its first failure is its end.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "collectives/base/waiter.h"
#include "collectives/host/host_communicator.h"
#include "server/group/call_timeout.h"
#include "server/group/process_group.h"

namespace ringmend {

class StrictTeam final : public ProcessGroup {
 public:
  StrictTeam(Site& site, GroupId id, Members members);

  GroupId id() const override { return id_; }
  Members members() const override { return members_; }
  absl::StatusOr<Outcome> Perform(const Call& call, Pager* pager) override;
  absl::Status WarmUp() override;
  void Abort(const absl::Status& cause) override;
  void Wake() override { waiter_.Wake(); }
  void Disband() override;
  Sequence begun() const override { return begun_.load(std::memory_order_relaxed); }
  Sequence completed() const override { return completed_.load(std::memory_order_relaxed); }
  std::string Pending() const override;

 private:
  // The transfers from one member to another.
  struct Lane;

  std::unique_ptr<HostCommunicator> NewCommunicator(const Members& members, uint64_t channel,
                                                    Waiter& waiter);
  Communicator& CommunicatorFor(const Call& call);
  absl::Status RunCollective(const Call& call, Sequence sequence, Pager* pager);
  absl::Status Oversee(absl::Duration waited);
  absl::Status HasFinished(const std::vector<int>& ranks) const;
  absl::Status AwaitVerdict(const absl::Status& failure, Waiter& waiter);
  absl::Status Fail(const absl::Status& failure);
  absl::Status FirstCause();

  // In team_transfer.cc.
  absl::StatusOr<Outcome> Transfer(const Call& call, Pager* pager);
  absl::Status OverseeMatch(const Call& call, CallTimeout& patience, absl::Duration waited);
  absl::Status Carry(const Call& call, int peer, uint64_t ticket, Pager* pager);
  std::shared_ptr<Lane> LaneWith(Verb verb, int peer);

  Site& site_;
  const GroupId id_;
  const Members members_;
  Waiter waiter_;  // Of collectives. Its abort is the group's.
  std::atomic<Sequence> begun_{};
  std::atomic<Sequence> completed_{};
  std::atomic<Verb> verb_{};

  std::mutex running_;  // Held through a collective. Guards these three.
  std::unique_ptr<HostCommunicator> host_;
  std::unique_ptr<NcclCommunicator> gpu_;
  CallTimeout patience_;

  absl::Mutex mutex_;
  absl::Status doom_ ABSL_GUARDED_BY(mutex_);  // Of collectives, if it came before the abort.
  std::map<std::pair<Verb, int>, std::shared_ptr<Lane>> lanes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringmend
