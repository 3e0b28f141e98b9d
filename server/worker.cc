#include "server/worker.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/base/errors.h"
#include "collectives/signature.h"
#include "server/group/abort_policy.h"
#include "server/group/continue_policy.h"

namespace ringmend {
namespace {

absl::Status Closed() { return absl::CancelledError("the group is closed"); }

absl::Status CheckSubset(const std::vector<int>& ranks, const Members& parent, int own) {
  const auto refuse = [](int rank, absl::string_view problem) {
    return absl::InvalidArgumentError(absl::StrCat("subgroup: rank ", rank, problem));
  };
  for (const int rank : ranks) {
    if (IndexOf(parent, rank) < 0) return refuse(rank, " is not in this group");
  }
  if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end()) {
    return refuse(*twice, " is listed twice");
  }
  if (std::ranges::binary_search(ranks, own)) return absl::OkStatus();
  return refuse(own, " is not among the ranks, and only they make the subgroup");
}

}  // namespace

Worker::Worker(Settings settings) : site_(std::move(settings)) {
  site_.leave = [this](const std::string& reason) { Abort(reason); };
  site_.fail = [this](const absl::Status& cause) { FailJob(cause); };
}

absl::StatusOr<std::unique_ptr<Worker>> Worker::Start(Settings settings,
                                                      const std::vector<grpc::Service*>& services) {
  std::unique_ptr<Worker> worker(new Worker(std::move(settings)));
  Site& site = worker->site_;
  const absl::Status listening = site.connections.Listen();
  std::vector<grpc::Service*> served = services;
  served.push_back(worker->inspector_->service());
  // An address that cannot be bound is better explained by this.
  auto control = Control::Start(site.settings, site.connections.card(), *worker, served);
  if (!control.ok()) return control.status();
  site.control = *std::move(control);
  RINGMEND_TRY(listening);
  RINGMEND_TRY(worker->inspector_->Start());
  return worker;
}

Worker::~Worker() {
  inspector_->Stop();
  std::map<GroupId, std::shared_ptr<ProcessGroup>> groups;
  {
    absl::MutexLock lock(&mutex_);
    groups.swap(groups_);
  }
  if (site_.control) site_.control->Flush();
  // Links go first, so that stopping the server delivers what they still hold.
  for (const auto& [id, process_group] : groups) process_group->Disband();
  site_.gpus.Stop();
  site_.connections.StopListening();
  site_.control.reset();
}

absl::Status Worker::Join() {
  absl::StatusOr<std::vector<PeerInfo>> cards = site_.control->Join(joining_);
  if (!cards.ok()) return cards.status();
  RINGMEND_TRY(site_.connections.CheckReach(*cards));
  site_.cards = *std::move(cards);

  std::vector<int> ranks(site_.cards.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::shared_ptr<ProcessGroup> world;
  {
    absl::MutexLock lock(&mutex_);
    world = AddGroup(kWorld, Members(std::move(ranks)));
  }
  RINGMEND_TRY(world->WarmUp());
  site_.control->SetReady();
  return absl::OkStatus();
}

std::shared_ptr<ProcessGroup> Worker::AddGroup(GroupId id, Members members) {
  std::shared_ptr<ProcessGroup> process_group;
  if (site_.settings.on_failure == OnFailure::kContinue) {
    process_group = mending_ = std::make_shared<MendingTeam>(site_);
  } else {
    process_group = std::make_shared<StrictTeam>(site_, id, std::move(members));
  }
  if (const auto node = group_failures_.extract(id)) process_group->Abort(node.mapped());
  if (!failure_.ok()) process_group->Abort(failure_);
  return groups_[id] = process_group;
}

std::shared_ptr<ProcessGroup> Worker::Find(GroupId group) {
  absl::MutexLock lock(&mutex_);
  const auto found = groups_.find(group);
  return found == groups_.end() || completed_.contains(group) ? nullptr : found->second;
}

absl::StatusOr<std::shared_ptr<ProcessGroup>> Worker::Subgroup(GroupId parent,
                                                               std::vector<int> ranks) {
  const std::shared_ptr<ProcessGroup> process_group = Find(parent);
  if (!process_group) return Closed();
  if (mending())
    return absl::InvalidArgumentError("subgroup: on-failure=continue has no subgroups");
  std::ranges::sort(ranks);
  RINGMEND_TRY(CheckSubset(ranks, process_group->members(), site_.settings.rank));
  auto hash = static_cast<uint64_t>(parent);
  for (const int rank : ranks) hash = Mix(hash, rank);

  absl::MutexLock lock(&mutex_);
  RINGMEND_TRY(failure_);
  if (gone_) return Closed();
  return AddGroup(GroupId{Mix(hash, subgroups_[hash]++)}, Members(std::move(ranks)));
}

void Worker::Close(GroupId group) {
  site_.gpus.watchdog().Drain(group == kWorld ? std::nullopt
                                              : std::optional(static_cast<uint64_t>(group)));
  Finish finish{.all = group == kWorld};
  std::shared_ptr<ProcessGroup> subgroup;
  bool announce = false;
  {
    absl::MutexLock lock(&mutex_);
    for (const auto& [id, process_group] : groups_) {
      if (!finish.all && id != group) continue;
      process_group->Abort(Closed());
      finish.completed[id] = completed_[id] = process_group->completed();
    }
    // The world's links stay until the worker stops.
    if (finish.all) {
      finish.completed = completed_;
    } else if (auto node = groups_.extract(group)) {
      subgroup = node.mapped();
    }
    announce = !gone_ && (finish.all || subgroup);
    gone_ = gone_ || finish.all;
  }
  if (const auto world = mending(); world && announce) return world->membership().Leave(kFinished);
  if (announce) site_.control->AnnounceFinish(finish);
  if (subgroup) subgroup->Disband();
}

void Worker::Abort(const std::string& reason) {
  {
    absl::MutexLock lock(&mutex_);
    if (std::exchange(gone_, true)) return;
  }
  const absl::Status cause = absl::CancelledError(absl::StrCat("this rank has left: ", reason));
  FailJob(cause);
  if (const auto world = mending()) return world->membership().Leave(reason);
  site_.control->AnnounceLoss(Rank{site_.settings.rank}, reason);
}

absl::Status Worker::failure() const {
  absl::MutexLock lock(&mutex_);
  return failure_.ok() && mending_ ? mending_->membership().eviction() : failure_;
}

std::shared_ptr<MendingTeam> Worker::mending() const {
  absl::MutexLock lock(&mutex_);
  return mending_;
}

WorkerStatus Worker::Status() const {
  WorkerStatus worker_status{.failure = failure()};
  if (const std::shared_ptr<MendingTeam> process_group = mending()) {
    worker_status.epoch =
        process_group->membership().Use([](Membership& machine) { return machine.view()->epoch; });
  }
  absl::MutexLock lock(&mutex_);
  worker_status.gone = gone_;
  for (const auto& [id, process_group] : groups_) worker_status.groups.push_back(process_group);
  return worker_status;
}

void Worker::FailJob(const absl::Status& cause) {
  absl::MutexLock lock(&mutex_);
  if (!failure_.ok()) return;
  failure_ = cause;
  std::vector<std::string> pending;
  for (const auto& [id, process_group] : groups_) {
    if (std::string call = process_group->Pending(); !call.empty())
      pending.push_back(std::move(call));
  }
  // Before any call can fail, since a launcher may end this process as soon as one does.
  Log(site_.settings.rank, absl::StrCat(cause.message(), pending.empty() ? "" : "; pending: ",
                                        absl::StrJoin(pending, ", ")));
  joining_.Abort(cause);
  for (const auto& [id, process_group] : groups_) process_group->Abort(cause);
  site_.gpus.watchdog().Abort(cause);
}

void Worker::OnLost(Rank rank, const absl::Status& cause) {
  if (site_.settings.on_failure == OnFailure::kContinue) {
    if (const auto world = mending()) world->membership().OnLost(rank, cause);
    return;
  }
  {
    absl::MutexLock lock(&mutex_);
    if (gone_) return;
  }
  FailJob(cause);
}

void Worker::OnFinished(Rank rank, const Finish& finish) {
  site_.finishes.Add(rank, finish);
  site_.wait_queue.Wake();
  absl::MutexLock lock(&mutex_);
  for (const auto& [id, process_group] : groups_) process_group->Wake();
}

void Worker::OnGroupFailed(GroupId group, const absl::Status& cause) {
  absl::MutexLock lock(&mutex_);
  if (const auto found = groups_.find(group); found != groups_.end()) {
    found->second->Abort(cause);
  } else {
    group_failures_.emplace(group, cause);
  }
}

void Worker::OnLetter(Rank from, const std::string& letter) {
  if (site_.gpus.Deliver(letter)) return site_.wait_queue.Wake();
  if (const auto world = mending()) return world->membership().OnLetter(letter);
  if (site_.match_queue.Deliver(ToInt(from), letter)) site_.wait_queue.Wake();
}

void Worker::OnLink(const LinkHello& hello, std::unique_ptr<Link> link) {
  site_.connections.Park(hello, std::move(link));
}

Sequence Worker::Begun(GroupId group) {
  if (const auto reached = site_.gpus.watchdog().Reached(static_cast<uint64_t>(group))) {
    return Sequence{*reached};
  }
  absl::MutexLock lock(&mutex_);
  if (const auto found = groups_.find(group); found != groups_.end()) return found->second->begun();
  const auto closed = completed_.find(group);
  return closed == completed_.end() ? Sequence{} : closed->second;
}

}  // namespace ringmend
