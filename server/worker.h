// One rank's part in a job, hosted by a daemon or in the trainer's own process. Under
// on-failure=abort, this is the only place where a verdict becomes an abort.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/config/settings.h"
#include "server/control/control.h"
#include "server/group/process_group.h"
#include "server/monitoring/inspector.h"

namespace ringmend {

class MendingTeam;

// Thread-safe.
class Worker final : private Control::Listener {
 public:
  static constexpr GroupId kWorld{};

  // Binds its ports. `services` are served beside its own, and must outlive it.
  static absl::StatusOr<std::unique_ptr<Worker>> Start(
      Settings settings, const std::vector<grpc::Service*>& services = {});
  // Stops serving. No call may be pending, and no team may be in use.
  ~Worker() override;

  const Settings& settings() const { return site_.settings; }
  NcclCommFactory& gpus() { return site_.gpus; }

  // Waits for every rank, and proves the data path. There is no team before it has succeeded.
  absl::Status Join();

  // Null if there is no such group, or it has been closed.
  std::shared_ptr<ProcessGroup> Find(GroupId group);
  absl::StatusOr<std::shared_ptr<ProcessGroup>> Subgroup(GroupId parent, std::vector<int> ranks);

  // Tells the other members that this rank has finished with the group; with kWorld, with all of
  // them. Pending calls fail.
  void Close(GroupId group);
  // Takes this rank out of the job at once. Joining and all calls fail with CANCELLED.
  void Abort(const std::string& reason);
  // The same when the trainer has not asked for it, and so must not be told that it cancelled.
  void Dismiss(const std::string& reason) {
    dismissed_ = true;
    Abort(reason);
  }
  bool dismissed() const { return dismissed_; }

  // Why the job is over for this worker, or OK. Closing is no failure.
  absl::Status failure() const;

 private:
  explicit Worker(Settings settings);

  std::shared_ptr<ProcessGroup> AddGroup(GroupId id, Members members)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailJob(const absl::Status& cause);
  std::shared_ptr<MendingTeam> mending() const;
  WorkerStatus Status() const;

  void OnLost(Rank rank, const absl::Status& cause) override;
  void OnFinished(Rank rank, const Finish& finish) override;
  void OnGroupFailed(GroupId group, const absl::Status& cause) override;
  void OnLetter(Rank from, const std::string& letter) override;
  void OnLink(const LinkHello& hello, std::unique_ptr<Link> link) override;
  Sequence Begun(GroupId group) override;

  Site site_;
  const std::unique_ptr<Inspector> inspector_ = Inspector::Make(site_, [this] { return Status(); });
  Waiter joining_;

  std::atomic<bool> dismissed_ = false;
  mutable absl::Mutex mutex_;
  std::map<GroupId, std::shared_ptr<ProcessGroup>> groups_ ABSL_GUARDED_BY(mutex_);
  // The world under on-failure=continue, once there is one. It deals with losses itself.
  std::shared_ptr<MendingTeam> mending_ ABSL_GUARDED_BY(mutex_);
  std::map<GroupId, Sequence> completed_ ABSL_GUARDED_BY(mutex_);  // In closed groups.
  // How many subgroups have had each hash of parent and ranks.
  std::map<uint64_t, uint64_t> subgroups_ ABSL_GUARDED_BY(mutex_);
  // Of groups that this worker has not made yet, or is not in.
  std::map<GroupId, absl::Status> group_failures_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  bool gone_ ABSL_GUARDED_BY(mutex_) = false;  // It has told the others of its finish or its abort.
};

}  // namespace ringmend
