// What is behind a Group: the checks, the order of calls, and closing.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/backend.h"
#include "client/fork_guard.h"
#include "client/gpu_launch_order.h"
#include "client/known_members.h"
#include "client/scheduler.h"
#include "ringmend/ringmend.h"

namespace ringmend {

// Thread-safe. It must be closed before it is destroyed.
class Group::Impl : public std::enable_shared_from_this<Impl> {
 public:
  static Group ForJob(std::unique_ptr<Backend> backend);

  int rank() const { return rank_; }
  Members members() const { return known_ ? known_->members() : members_; }
  bool continues() const { return known_ != nullptr; }
  const ForkGuard& fork_guard() const { return fork_guard_; }

  // On the calling thread, unless earlier calls are pending.
  absl::StatusOr<Outcome> Run(Call&& call);
  Work Start(Call&& call);

  absl::StatusOr<Group> Subgroup(std::vector<int> ranks);
  void Close();
  void Abort(const std::string& reason);

 private:
  // The subgroups of one job, at any depth.
  struct Family {
    std::mutex mutex;
    std::vector<std::weak_ptr<Impl>> subgroups;
    bool closed = false;
    GpuLaunchOrder gpu_launch_order;
  };

  Impl(std::unique_ptr<Backend> backend, std::shared_ptr<Family> family, bool whole_job);
  absl::Status Check(Call& call) const;
  Work Queue(Call&& call, const absl::Status& checked);

  const ForkGuard fork_guard_;
  const std::shared_ptr<Backend> backend_;
  const int rank_;
  const Members members_;
  const std::shared_ptr<KnownMembers> known_;  // Takes their place under on-failure=continue.
  const std::shared_ptr<Family> family_;
  const bool whole_job_;
  Scheduler scheduler_;
  std::once_flag closed_;
};

}  // namespace ringmend
