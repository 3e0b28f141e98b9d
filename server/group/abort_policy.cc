#include "server/group/abort_policy.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"

namespace ringmend {
namespace {

// Too many to ride with the roll call.
constexpr int64_t kWarmUpElements = 8192;
constexpr absl::Duration kNewsPatience = absl::Milliseconds(100);

}  // namespace

StrictTeam::StrictTeam(Site& site, GroupId id, Members members)
    : ProcessGroup(site),
      site_(site),
      id_(id),
      members_(std::move(members)),
      waiter_([this](absl::Duration waited) { return Oversee(waited); }),
      host_(NewCommunicator(members_, static_cast<uint64_t>(id), waiter_)) {}

std::unique_ptr<HostCommunicator> StrictTeam::NewCommunicator(const Members& members,
                                                              uint64_t channel, Waiter& waiter) {
  const auto open = [this, channel, &waiter](int rank) {
    return site_.connections.Open(*site_.control, site_.cards[rank], channel, waiter);
  };
  return std::make_unique<HostCommunicator>(site_.connections.Place(members, site_.cards), open,
                                            waiter);
}

absl::StatusOr<Outcome> StrictTeam::Perform(const Call& call, Pager* pager) {
  if (OnGpu(call)) RINGMEND_TRY(site_.gpus.Admit(call));
  if (IsTransfer(call.verb)) return Transfer(call, pager);
  const std::lock_guard lock(running_);
  if (waiter_.aborted()) return FirstCause();
  const Sequence sequence = Next(begun());
  const absl::Status status = RunCollective(call, sequence, pager);
  if (status.ok()) return Outcome{members_};
  return Extended(
      status, absl::StrCat("; in call ", static_cast<uint64_t>(sequence), ", ", Describe(call)));
}

// The proof is call zero, so that the user's calls count from one.
absl::Status StrictTeam::WarmUp() {
  std::vector<int32_t> ones(kWarmUpElements, 1);
  const Call call{.verb = Verb::kAllReduce,
                  .timeout = site_.settings.join_timeout,
                  .outputs = {Tensor(ones.data(), DType::kInt32, {kWarmUpElements})}};
  const std::lock_guard lock(running_);
  if (waiter_.aborted()) return waiter_.status();
  RINGMEND_TRY(RunCollective(call, Sequence{}, nullptr));
  if (std::ranges::count(ones, std::ssize(members_)) == kWarmUpElements) return absl::OkStatus();
  return Fail(absl::DataLossError("the first all-reduce gave a wrong sum"));
}

Communicator& StrictTeam::CommunicatorFor(const Call& call) {
  if (!OnGpu(call)) return *host_;
  if (!gpu_) {
    const auto on_failure = [this](const absl::Status& cause) { Fail(cause).IgnoreError(); };
    gpu_ = site_.gpus.NewCommunicator(
        {id_, static_cast<uint64_t>(id_), members_, site_.cards, on_failure}, *host_, waiter_);
  }
  return *gpu_;
}

absl::Status StrictTeam::RunCollective(const Call& call, Sequence sequence, Pager* pager) {
  verb_.store(call.verb, std::memory_order_relaxed);
  begun_.store(sequence, std::memory_order_relaxed);
  patience_ = CallTimeout(site_.settings, call);
  // Callers take a host call's success to mean that the GPU results before it are sound.
  absl::Status status = gpu_ && !OnGpu(call) ? gpu_->CheckErrors() : absl::OkStatus();
  if (status.ok()) status = CommunicatorFor(call).Run(call, static_cast<uint64_t>(sequence), pager);
  if (!status.ok()) return Fail(AwaitVerdict(status, waiter_));
  completed_.store(sequence, std::memory_order_relaxed);
  return absl::OkStatus();
}

absl::Status StrictTeam::Oversee(absl::Duration waited) {
  std::vector<int> gone = site_.finishes.Before(id_, begun(), members_);
  if (!gone.empty()) {
    // Any others may have finished only because the first one's finish failed their calls.
    gone.resize(1);
    return HasFinished(gone);
  }
  return patience_.Check(waited, [this] {
    return site_.control->Late(id_, begun(), {members_.begin(), members_.end()});
  });
}

absl::Status StrictTeam::HasFinished(const std::vector<int>& ranks) const {
  const std::string text = ranks.size() == 1
                               ? absl::StrCat(" has finished (", site_.cards[ranks[0]].address, ")")
                               : " have finished";
  return Blaming(absl::UnavailableError(NameRanks(ranks) + text), ranks);
}

// A broken link only says that the peer has stopped, which it also does on hearing of a failure
// elsewhere. News of the real cause is then on its way.
absl::Status StrictTeam::AwaitVerdict(const absl::Status& failure, Waiter& waiter) {
  const std::optional<int> peer = PeerOfLinkFailure(failure);
  if (!peer) return failure;
  site_.control->Suspect(Rank{*peer});
  const absl::Duration deadline = Uptime() + 3 * site_.settings.failure_timeout;
  while (Uptime() < deadline) {
    waiter.Restart();
    RINGMEND_TRY(waiter.Sleep());
  }
  const std::string seen = absl::StrCat("it answers probes, but rank ", site_.settings.rank,
                                        " cannot exchange data with it: ", failure.message());
  site_.control->AnnounceLoss(Rank{*peer}, seen);
  const std::string name = NameWorker(site_.settings, *peer, site_.cards[*peer].address);
  site_.fail(Blaming(absl::UnavailableError(absl::StrCat("lost ", name, ": ", seen)), {*peer}));
  return waiter_.status();
}

// Ends the group, tells whoever would not find out otherwise, and returns the first cause.
absl::Status StrictTeam::Fail(const absl::Status& failure) {
  if (!waiter_.aborted()) {
    Abort(failure);
    const bool news = absl::IsDeadlineExceeded(failure) || absl::IsFailedPrecondition(failure);
    if (news) site_.control->AnnounceFailure(id_, failure);
    if (news || absl::IsUnavailable(failure)) {
      Log(site_.settings.rank, failure.message());
    } else {
      site_.leave(std::string(failure.message()));
    }
  }
  // A trainer that crashes on this error must not take the news with it, and be blamed instead.
  site_.control->FlushNews(kNewsPatience);
  return waiter_.status();
}

void StrictTeam::Abort(const absl::Status& cause) {
  if (absl::IsUnavailable(cause) && !waiter_.aborted()) {
    // A rank that met a finish sooner may have crashed on the error. The finish came first.
    const std::vector<int> gone = site_.finishes.Before(id_, Next(completed()), members_);
    absl::MutexLock lock(&mutex_);
    if (!gone.empty()) doom_.Update(HasFinished({gone.front()}));
  }
  waiter_.Abort(cause);
  site_.gpus.watchdog().FailGroup(static_cast<uint64_t>(id_), cause);
  site_.wait_queue.Wake();
}

absl::Status StrictTeam::FirstCause() {
  absl::MutexLock lock(&mutex_);
  return doom_.ok() ? waiter_.status() : doom_;
}

void StrictTeam::Disband() {
  const std::lock_guard running(running_);
  gpu_.reset();
  host_.reset();
  absl::MutexLock lock(&mutex_);
  lanes_.clear();
}

std::string StrictTeam::Pending() const {
  const Sequence sequence = begun();
  if (sequence == completed() || waiter_.aborted()) return "";
  return absl::StrCat(NameOf(verb_.load(std::memory_order_relaxed)), " (call ",
                      static_cast<uint64_t>(sequence), ")");
}

}  // namespace ringmend
