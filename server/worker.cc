#include "server/worker.h"

#include <array>
#include <climits>

#include "absl/strings/str_join.h"
#include "collectives/base/job_event.h"
#include "server/group/abort_policy.h"
#include "server/group/continue_policy.h"

namespace ringmend {
namespace {

absl::Status Closed() { return absl::CancelledError("the group is closed"); }

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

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

Worker::Worker(Settings settings)
    : settings_(std::move(settings)),
      inspector_(Inspector::Create(settings_, *control_, connections_, recorder_,
                                   [this] { return Snapshot(); })) {
  connections_.SetControlPlane(*control_);
}

absl::StatusOr<std::unique_ptr<Worker>> Worker::Start(Settings settings,
                                                      std::vector<grpc::Service*> services) {
  std::unique_ptr<Worker> worker(new Worker(std::move(settings)));
  services.push_back(worker->inspector_->service());
  // If the address cannot be bound both of these fail, and the first explains it better.
  RINGMEND_TRY(worker->control_->Serve(services));
  RINGMEND_TRY(worker->listen_status_);
  RINGMEND_TRY(worker->inspector_->Start());
  return worker;
}

Worker::~Worker() {
  inspector_->Stop();
  if (MembershipDriver* driver = membership()) {
    driver->Leave({});
    driver->AwaitExit();
  }
  control_->Flush();
  mutex_.lock();
  const auto groups = std::exchange(groups_, {});
  mutex_.unlock();
  // Close the links before the server stops, so that stopping delivers what they still hold.
  for (const auto& [id, group] : groups) group->Close();
  nccl_.watchdog().Stop();
  connections_.StopListening();
  control_->Stop(inspector_);
}

absl::Status Worker::Join() {
  RINGMEND_ASSIGN(const PeerTable peers, control_->Join(joining_));
  RINGMEND_TRY(connections_.CheckTransport(*peers));
  point_to_point_.SetPeers(peers);

  const PeerInfo& own = connections_.own();
  std::set<int> ranks = {settings_.rank};
  bool is_replacement = true;
  for (const PeerInfo& peer : *peers) {
    ranks.insert(ToInt(peer.rank));
    is_replacement &= peer.identity() != own.identity();
  }
  std::shared_ptr<ProcessGroup> world;
  {
    const MutexLock lock(mutex_);
    peers_ = peers;
    if (settings_.on_failure == OnFailure::kContinue) {
      membership_ =
          std::make_unique<MembershipDriver>(settings_, control_->prober(), control_->messenger(),
                                             own, peers, [this] { WakeGroups(); });
    }
    world = AddGroup(kWorld, Members({ranks.begin(), ranks.end()}));
  }
  // Makes the prober repeat the verdicts that it reached before there was a driver to take them.
  if (membership() != nullptr) control_->prober().SetMembers(peers);
  if (!is_replacement) RINGMEND_TRY(world->WarmUp());
  control_->SetServing(true);
  serving_ = true;
  return absl::OkStatus();
}

std::shared_ptr<ProcessGroup> Worker::AddGroup(GroupId id, Members members) {
  const auto make_policy = [this, peers = peers_, driver = membership_.get()](
                               ProcessGroup& group) -> std::unique_ptr<FailurePolicy> {
    JobControl& job = *this;
    if (driver != nullptr) {
      return std::make_unique<ContinuePolicy>(group, settings_, *driver, control_->prober(),
                                              connections_, job);
    }
    return std::make_unique<AbortPolicy>(group, settings_, peers, control_->prober(),
                                         closed_groups_, job);
  };
  const auto group =
      std::make_shared<ProcessGroup>(id, std::move(members), settings_, control_->messenger(),
                                     connections_, nccl_, point_to_point_, recorder_, make_policy);
  if (const auto node = group_failures_.extract(id)) group->Abort(node.mapped());
  if (!failure_.ok()) group->Abort(failure_);
  return groups_[id] = group;
}

std::shared_ptr<ProcessGroup> Worker::Find(GroupId group) {
  const MutexLock lock(mutex_);
  const auto found = groups_.find(group);
  return found == groups_.end() || completed_.contains(group) ? nullptr : found->second;
}

absl::StatusOr<std::shared_ptr<ProcessGroup>> Worker::Subgroup(GroupId parent,
                                                               std::vector<int> ranks) {
  const std::shared_ptr<ProcessGroup> parent_group = Find(parent);
  if (!parent_group) return Closed();
  if (membership() != nullptr) {
    return absl::InvalidArgumentError("subgroup: on-failure=continue has no subgroups");
  }
  std::ranges::sort(ranks);
  RINGMEND_TRY(CheckSubset(ranks, parent_group->members(), settings_.rank));
  auto hash = static_cast<uint64_t>(parent);
  for (const int rank : ranks) hash = Mix(hash, rank);

  const MutexLock lock(mutex_);
  RINGMEND_TRY(failure_);
  if (left_) return Closed();
  return AddGroup(GroupId{Mix(hash, subgroups_[hash]++)}, Members(std::move(ranks)));
}

void Worker::BeginClose(GroupId group, std::vector<PendingTransfer> pending) {
  const std::shared_ptr<ProcessGroup> open = Find(group);
  if (!open || open->waiter().aborted() || membership() != nullptr) return;
  control_->prober().AnnounceClose(
      {.completed = {{group, open->completed()}}, .pending = std::move(pending)});
}

void Worker::Close(GroupId group) {
  CloseNotice notice{.all = group == kWorld};
  nccl_.watchdog().Drain(notice.all ? std::nullopt : std::optional(static_cast<uint64_t>(group)));
  std::shared_ptr<ProcessGroup> subgroup;
  bool announce = false;
  {
    const MutexLock lock(mutex_);
    for (const auto& [id, open] : groups_) {
      if (!notice.all && id != group) continue;
      open->Abort(Closed());
      notice.completed[id] = completed_[id] = open->completed();
    }
    // The world's links stay open until the worker stops.
    if (notice.all) {
      notice.completed = completed_;
    } else if (auto node = groups_.extract(group)) {
      subgroup = node.mapped();
    }
    announce = !left_ && (notice.all || subgroup);
    left_ = left_ || notice.all;
  }
  MembershipDriver* driver = membership();
  if (announce) driver != nullptr ? driver->Leave({}) : control_->prober().AnnounceClose(notice);
  if (subgroup) subgroup->Close();
}

void Worker::AbortSubgroup(GroupId group) {
  const std::shared_ptr<ProcessGroup> subgroup = group == kWorld ? nullptr : Find(group);
  if (!subgroup || subgroup->waiter().aborted()) return;
  subgroup->Abort(absl::CancelledError("this rank has aborted the group"));
  const std::string text = absl::StrCat("rank ", settings_.rank, " has aborted the group");
  control_->prober().AnnounceFailure(group,
                                     Blaming(absl::UnavailableError(text), {settings_.rank}));
}

void Worker::Abort(const std::string& reason) {
  {
    const MutexLock lock(mutex_);
    if (std::exchange(left_, true)) return;
  }
  AbortLocalGroups(absl::CancelledError(absl::StrCat("this rank has left: ", reason)));
  if (MembershipDriver* driver = membership()) return driver->Leave({Exit::kAborted, reason});
  control_->prober().AnnounceLoss(Rank{settings_.rank}, reason).IgnoreError();
}

void Worker::AbortLocalGroups(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  if (!failure_.ok()) return;
  failure_ = cause;
  std::vector<std::string> pending;
  for (const auto& [id, group] : groups_) {
    if (std::string call = group->Pending(); !call.empty()) pending.push_back(std::move(call));
  }
  // Report before any call can fail, since a launcher may end this process as soon as one does.
  Log(settings_.rank, absl::StrCat(cause.message(), pending.empty() ? "" : "; pending: ",
                                   absl::StrJoin(pending, ", ")));
  SendBlame(cause);
  joining_.Abort(cause);
  for (const auto& [id, group] : groups_) group->Abort(cause);
  nccl_.watchdog().Abort(cause);
}

void Worker::WakeGroups() {
  const MutexLock lock(mutex_);
  for (const auto& [id, group] : groups_) group->waiter().Wake();
}

absl::Status Worker::failure() const {
  const MutexLock lock(mutex_);
  return failure_.ok() && membership_ ? membership_->eviction() : failure_;
}

MembershipDriver* Worker::membership() const {
  const MutexLock lock(mutex_);
  return membership_.get();
}

WorkerStatus Worker::Snapshot() {
  WorkerStatus status{.progress = [this](GroupId group) { return ProgressIn(group); },
                      .failure = failure()};
  const MutexLock lock(mutex_);
  if (membership_) status.epoch = membership_->view()->epoch;
  status.left = left_;
  for (const auto& [id, group] : groups_) status.groups.push_back(group);
  return status;
}

void Worker::OnLost(const Loss& loss, const absl::Status& cause) {
  if (settings_.on_failure == OnFailure::kContinue) {
    if (MembershipDriver* driver = membership()) driver->OnLost(loss);
  } else if (!Snapshot().left) {
    AbortLocalGroups(cause);
  }
}

void Worker::OnClosed(const PeerInfo& peer, const CloseNotice& notice) {
  closed_groups_.Add(peer, notice);
  point_to_point_.WakeAll();
  WakeGroups();
}

void Worker::OnGroupFailed(GroupId group, const absl::Status& cause) {
  const MutexLock lock(mutex_);
  if (const auto found = groups_.find(group); found != groups_.end()) {
    SendBlame(cause);
    found->second->Abort(cause);
  } else {
    group_failures_.emplace(group, cause);
  }
}

void Worker::OnTick() {
  const std::shared_ptr<ProcessGroup> world = Find(kWorld);
  const bool usable = world && !world->waiter().aborted() && failure().ok();
  if (!usable && serving_.exchange(false)) control_->SetServing(false);
  if (MembershipDriver* driver = membership()) driver->OnTick();
}

void Worker::OnMessage(Rank from, PeerMessage message) {
  if (auto* envelope = std::get_if<Envelope>(&message)) {
    matches_.Deliver({ToInt(from), std::move(*envelope)});
  } else if (MembershipDriver* driver = membership()) {
    driver->OnMessage(std::get<MembershipMessage>(message));
  }
}

void Worker::OnLink(const LinkHello& hello, std::unique_ptr<Link> link) {
  connections_.AddIncoming(hello, std::move(link));
}

CallProgress Worker::ProgressIn(GroupId group) {
  CallProgress progress{.pid = trainer_pid_, .host = HostName()};
  const std::optional<uint64_t> reached = nccl_.watchdog().Reached(static_cast<uint64_t>(group));
  const MutexLock lock(mutex_);
  if (reached) {
    progress.begun = Sequence{*reached};
  } else if (const auto open = groups_.find(group); open != groups_.end()) {
    progress.begun = open->second->begun();
    if (const auto call = open->second->PendingEntry())
      progress.pending_for = absl::FromChrono(call->time);
  } else if (const auto closed = completed_.find(group); closed != completed_.end()) {
    progress.begun = closed->second;
  }
  return progress;
}

}  // namespace ringmend
