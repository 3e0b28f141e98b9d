#include "client/group_impl.h"

#include <thread>
#include <utility>

#include "client/work_state.h"
#include "collectives/base/errors.h"
#include "collectives/base/interrupt.h"
#include "collectives/check.h"
#include "collectives/nccl/plan.h"

namespace ringmend {

Group::Impl::Impl(std::unique_ptr<Backend> backend, std::shared_ptr<Family> family, bool whole_job)
    : backend_(std::move(backend)),
      rank_(backend_->rank()),
      members_(backend_->members()),
      known_(backend_->continues() ? std::make_shared<KnownMembers>(members_) : nullptr),
      family_(std::move(family)),
      whole_job_(whole_job) {}

Group Group::Impl::ForJob(std::unique_ptr<Backend> backend) {
  return Group(std::shared_ptr<Impl>(
      new Impl(std::move(backend), std::make_shared<Family>(), /*whole_job=*/true)));
}

absl::Status Group::Impl::Check(Call& call) const {
  if (!fork_guard_.here()) return ForkGuard::Elsewhere();
  if (call.verb == Verb::kGather && call.root != rank_) call.outputs.clear();
  if (call.verb == Verb::kScatter && call.root != rank_) call.inputs.clear();
  if (known_) call.issued = known_->members();
  const Members& members = call.issued ? *call.issued : members_;
  RINGMEND_TRY(CheckCall(call, rank_, members));
  RINGMEND_TRY(CheckMemory(call, rank_, members));
  return OnGpu(call) ? CheckGpuCall(call) : absl::OkStatus();
}

absl::StatusOr<Outcome> Group::Impl::Run(Call&& call) {
  RINGMEND_TRY(Check(call));
  const Scheduler::Lane lane = Scheduler::LaneOf(call);
  GpuLaunchOrder* turns = GpuLaunchOrder::Apply(call) ? &family_->gpu_launch_order : nullptr;
  const bool entered = turns != nullptr ? turns->TryEnter(scheduler_) : scheduler_.TryEnter(lane);
  if (!entered) return Queue(std::move(call), absl::OkStatus()).Wait();
  const uint64_t number = known_ ? known_->Issue() : 0;
  absl::StatusOr<Outcome> outcome = backend_->Run(call);
  if (known_) known_->Collect(number, outcome);
  if (turns != nullptr) turns->Pass();
  scheduler_.Leave(lane);
  return outcome;
}

Work Group::Impl::Start(Call&& call) {
  const absl::Status checked = Check(call);
  return Queue(std::move(call), checked);
}

Work Group::Impl::Queue(Call&& call, const absl::Status& checked) {
  auto state = std::make_shared<Work::State>();
  state->backend = backend_;
  state->known = known_;
  if (known_) state->number = known_->Issue();
  absl::Status status = checked;
  if (status.ok() && GpuLaunchOrder::Apply(call)) {
    status = family_->gpu_launch_order.Submit(
        scheduler_, [this, call = std::move(call)] { return backend_->Run(call); },
        [state](const absl::StatusOr<Outcome>& outcome) { state->Complete(outcome); });
  } else if (status.ok()) {
    const Scheduler::Lane lane = Scheduler::LaneOf(call);
    status = scheduler_.Submit(
        lane, [this, state, call = std::move(call)] { state->Complete(backend_->Run(call)); });
  }
  if (!status.ok()) state->Complete(status);
  return Work(std::move(state));
}

absl::StatusOr<Group> Group::Impl::Subgroup(std::vector<int> ranks) {
  if (!fork_guard_.here()) return ForkGuard::Elsewhere();
  const std::lock_guard lock(family_->mutex);
  if (family_->closed) return absl::CancelledError("the group is closed");
  absl::StatusOr<std::unique_ptr<Backend>> backend = backend_->Subgroup(std::move(ranks));
  if (!backend.ok()) return backend.status();
  std::shared_ptr<Impl> impl(new Impl(*std::move(backend), family_, /*whole_job=*/false));
  std::erase_if(family_->subgroups, [](const auto& subgroup) { return subgroup.expired(); });
  family_->subgroups.push_back(impl);
  return Group(std::move(impl));
}

void Group::Impl::Close() {
  if (!fork_guard_.here()) return;
  if (Scheduler::OnOwnThread()) {
    // A callback has dropped the group, and closing waits for that callback.
    std::thread([self = shared_from_this()] { self->Close(); }).detach();
    return;
  }
  std::call_once(closed_, [this] {
    while (!scheduler_.Close(kInterruptInterval)) {
      if (InterruptRequested()) Abort(std::string(Interrupted().message()));
    }
    scheduler_.Join();
    std::vector<std::weak_ptr<Impl>> subgroups;
    if (whole_job_) {
      const std::lock_guard lock(family_->mutex);
      family_->closed = true;
      subgroups.swap(family_->subgroups);
    }
    for (const std::weak_ptr<Impl>& subgroup : subgroups) {
      if (const std::shared_ptr<Impl> alive = subgroup.lock()) alive->Close();
    }
    backend_->Close();
  });
}

void Group::Impl::Abort(const std::string& reason) {
  if (fork_guard_.here()) backend_->Abort(reason);
}

}  // namespace ringmend
