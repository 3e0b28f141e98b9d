#include "server/group/continue_policy.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <set>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/signature.h"

namespace ringmend {
namespace {

// Too many to ride with the roll call.
constexpr int64_t kWarmUpElements = 8192;

// Rounds of the protocol itself, which no caller's barrier can be mistaken for.
const Call kVote{.tag = 1};
const Call kReconcile{.tag = 2};

// What must agree about a call whatever members it was issued under. It is negative, and so can be
// the tag of the empty round that stands in for the call.
int32_t GistOf(const Call& call) {
  uint64_t hash = Mix(static_cast<uint64_t>(call.verb), HasRoot(call.verb) ? call.root : 0);
  if (Reduces(call.verb)) hash = Mix(hash, static_cast<uint64_t>(call.op));
  if (call.tensor_count() > 0) hash = Mix(hash, static_cast<uint64_t>(call.tensor(0).dtype));
  return static_cast<int32_t>(hash) | INT32_MIN;
}

// The machine counts the proof as its first call, and users count from the one after.
uint64_t NumberOf(const Step& step) { return static_cast<uint64_t>(step.call) - 1; }

// Whether the call overwrites something that its caller gave it. The output of a reduce_scatter may
// be a part of its input.
bool Overwrites(const Call& call, int rank) {
  const bool in_place = IsInPlace(call.verb) && call.verb != Verb::kSync;
  return (in_place || call.verb == Verb::kReduceScatter) && !call.outputs.empty() &&
         Writes(call, rank, 0);
}

// ABORTED is the one error that promises nothing about a call's input.
absl::Status Unrestored(const absl::Status& cause) { return absl::AbortedError(cause.message()); }

std::vector<int> Difference(const Members& from, const Members& less) {
  std::vector<int> ranks;
  std::ranges::set_difference(from, less, std::back_inserter(ranks));
  return ranks;
}

bool CanRunAmong(const Call& call, const Members& issued, const Members& members) {
  if (!IsInPlace(call.verb)) return issued == members;
  return !HasRoot(call.verb) || IndexOf(members, call.root) >= 0;
}

}  // namespace

MendingTeam::MendingTeam(Site& site)
    : ProcessGroup(site),
      site_(site),
      membership_(site.settings, *site.control, site.connections.card(), site.cards, waiter_),
      admitted_(membership_.Use([](Membership& machine) { return machine.learner() == nullptr; })),
      last_view_(membership_.Use([](Membership& machine) { return machine.view(); })) {
  std::set<int> ranks = {site.settings.rank};
  for (const PeerInfo& card : site.cards) ranks.insert(ToInt(card.rank));
  members_ = Members({ranks.begin(), ranks.end()});
}

Members MendingTeam::members() const {
  const std::lock_guard lock(members_mutex_);
  return members_;
}

absl::Status MendingTeam::Refusal(const Call& call) const {
  const auto refuse = [&](absl::string_view why) {
    return absl::InvalidArgumentError(absl::StrCat(NameOf(call.verb), ": ", why));
  };
  if (IsTransfer(call.verb)) return refuse("on-failure=continue has no send or recv");
  if (OnGpu(call)) RINGMEND_TRY(site_.gpus.Admit(call));
  if (!admitted_ && call.verb != Verb::kSync) {
    return refuse("this rank replaces a lost one, so its first call must be sync");
  }
  return absl::OkStatus();
}

absl::StatusOr<Outcome> MendingTeam::Perform(const Call& call, Pager* pager) {
  const std::lock_guard lock(running_);
  if (waiter_.aborted()) return waiter_.status();
  RINGMEND_TRY(Refusal(call));
  verb_.store(call.verb, std::memory_order_relaxed);
  const Sequence sequence = Next(completed());
  begun_.store(sequence, std::memory_order_relaxed);
  PendingCall pending{call, pager, CallTimeout(site_.settings, call)};
  absl::StatusOr<Outcome> outcome = Pursue(pending);
  if (outcome.ok()) return outcome;
  return Extended(outcome.status(), absl::StrCat("; in call ", static_cast<uint64_t>(sequence),
                                                 ", ", Describe(call)));
}

absl::Status MendingTeam::WarmUp() {
  const std::lock_guard lock(running_);
  // Verdicts that came before there was a council are now reached again.
  site_.control->SetMembers(site_.cards);
  if (!admitted_) return absl::OkStatus();
  std::vector<int32_t> ones(kWarmUpElements, 1);
  const Call call{.verb = Verb::kAllReduce,
                  .timeout = site_.settings.join_timeout,
                  .outputs = {Tensor(ones.data(), DType::kInt32, {kWarmUpElements})}};
  PendingCall pending{call, nullptr, CallTimeout(site_.settings, call)};
  RINGMEND_TRY(Pursue(pending).status());
  if (std::ranges::count(ones, std::ssize(members_)) == kWarmUpElements) return absl::OkStatus();
  return Quit(absl::DataLossError("the first all-reduce gave a wrong sum"));
}

// Does what the machine says until the call has an outcome, or this rank cannot go on.
absl::StatusOr<Outcome> MendingTeam::Pursue(PendingCall& pending) {
  pending_ = &pending;
  waiter_.Restart();
  absl::Status status;
  while (status.ok() && !waiter_.aborted()) {
    const Step step = membership_.Use([](Membership& machine) { return machine.Next(); });
    switch (step.kind) {
      case Step::Kind::kWait:
        status = admitted_ ? waiter_.Sleep() : AwaitState(pending);
        break;
      case Step::Kind::kRun:
        status = Attempt(pending, step);
        break;
      case Step::Kind::kOut:
        status = membership_.eviction();
        status.Update(absl::CancelledError("this rank has left"));
        break;
      case Step::Kind::kCommit:
      case Step::Kind::kFail:
        return Conclude(pending, step);
    }
  }
  const absl::Status cause = Quit(status.ok() ? waiter_.status() : status);
  return RollBack(pending).ok() ? cause : Unrestored(cause);
}

absl::Status MendingTeam::Enter(const ViewPtr& view) {
  const int least = site_.settings.min_workers;
  if (std::ssize(view->members) < least) {
    const Members left = MembersOf(*view);
    const std::vector<int> lost = Difference(members_, left);
    const std::string text = absl::StrCat("without ", NameRanks(lost), " the job has ", left.size(),
                                          " of the ", least, " workers that min-workers asks for");
    Log(site_.settings.rank, text);
    return Blaming(absl::UnavailableError(text), lost);
  }
  const auto channel = static_cast<uint64_t>(view->epoch);
  site_.connections.DiscardBefore(channel);
  auto waiter = std::make_shared<Waiter>([this](absl::Duration waited) { return Oversee(waited); });
  const auto open = [this, view, channel, &waiter = *waiter](int rank) {
    return site_.connections.Open(*site_.control, PeerInfoOf(*view->Find(Rank{rank})), channel,
                                  waiter);
  };
  const Members members = MembersOf(*view);
  auto host = std::make_unique<HostCommunicator>(site_.connections.Place(members, PeersOf(*view)),
                                                 open, *waiter);
  membership_.Guard(view->epoch, waiter);
  communicators_ = EpochCommunicators{view, members, std::move(waiter), std::move(host)};
  return absl::OkStatus();
}

void MendingTeam::EndTerm() {
  if (communicators_) communicators_->host->Revoke();
  communicators_.reset();
}

// An error means that this rank cannot go on. Anything less is the machine's to deal with.
absl::Status MendingTeam::Attempt(PendingCall& pending, const Step& step) {
  const Epoch epoch = step.view->epoch;
  if (!communicators_ || communicators_->view->epoch != epoch) {
    RINGMEND_TRY(RollBack(pending));
    RINGMEND_TRY(Enter(step.view));
  }
  pending.waited_before += std::exchange(pending.waited, {});
  std::optional<std::vector<Member>> admitted;
  absl::Status status = pending.call.verb == Verb::kSync ? Sync(pending, NumberOf(step), admitted)
                                                         : Exchange(pending, NumberOf(step));
  if (absl::IsFailedPrecondition(status)) status = Reconcile(pending, NumberOf(step), status);
  if (!status.ok()) return Report(status, epoch);

  const bool prepared = membership_.Use([&](Membership& machine) {
    return admitted ? machine.PrepareAdmission(epoch, *admitted) : machine.Prepare(epoch);
  });
  if (!prepared) return absl::OkStatus();
  status = communicators_->host->ExchangeSignatures(kVote, NumberOf(step));
  if (!status.ok()) return Report(status, epoch);
  membership_.Use([epoch](Membership& machine) { machine.AllPrepared(epoch); });
  return absl::OkStatus();
}

absl::Status MendingTeam::Exchange(PendingCall& pending, uint64_t number) {
  const Call& call = pending.call;
  const Members& issued = call.issued ? *call.issued : members_;
  pending.missing.reset();
  if (!CanRunAmong(call, issued, communicators_->members)) {
    pending.missing = Difference(issued, communicators_->members);
    return communicators_->host->ExchangeSignatures({.tag = GistOf(call)}, number);
  }
  if (OnGpu(call)) return ExchangeOnGpu(call, number);
  if (Overwrites(call, site_.settings.rank)) {
    RINGMEND_TRY(undo_log_.Take(call, pending.pager));
    pending.touched = true;
  }
  return communicators_->host->RunWithoutRevoking(call, number, pending.pager);
}

// NCCL works on a copy, so there is nothing to roll back.
absl::Status MendingTeam::ExchangeOnGpu(const Call& call, uint64_t number) {
  if (!communicators_->gpu) {
    const View& view = *communicators_->view;
    communicators_->gpu = site_.gpus.NewCommunicator(
        {id(), static_cast<uint64_t>(view.epoch), communicators_->members, PeersOf(view)},
        *communicators_->host, *communicators_->waiter);
  }
  const absl::StatusOr<Call> staged = gpu_stage_.Load(call, site_.settings.rank);
  return staged.ok() ? communicators_->gpu->RunToEnd(*staged, number) : staged.status();
}

absl::Status MendingTeam::DeliverOnGpu(const PendingCall& pending) {
  RINGMEND_TRY(gpu_stage_.Store(pending.call, site_.settings.rank));
  // A daemon's trainer has other streams, which do not follow this copy.
  if (pending.pager == nullptr) return absl::OkStatus();
  return gpu_stage_.gpu().Synchronize(pending.call.tensor(0).stream);
}

// Ranks that wait for their calls at different times can issue one under different members. If
// any of them ran it as an empty call, it is that for all, provided that all meant the same call.
absl::Status MendingTeam::Reconcile(PendingCall& pending, uint64_t number,
                                    const absl::Status& mismatch) {
  // The gist, whether it ran empty, and the missing ranks.
  std::vector<int32_t> note = {GistOf(pending.call), pending.missing ? 1 : 0};
  if (pending.missing) note.insert(note.end(), pending.missing->begin(), pending.missing->end());
  RINGMEND_TRY(
      communicators_->host->ExchangeSignatures(kReconcile, number, std::as_bytes(std::span(note))));
  bool same = true;
  pending.missing.reset();
  for (size_t index = 0; index < communicators_->members.size(); ++index) {
    const Bytes theirs = communicators_->host->PayloadOf(index);
    note.resize(theirs.size() / sizeof(int32_t));
    if (note.size() < 2)
      return LinkFailure(communicators_->members[index], "its note is too short");
    std::memcpy(note.data(), theirs.data(), note.size() * sizeof(int32_t));
    same &= note[0] == GistOf(pending.call);
    if (note[1] != 0 && !pending.missing) pending.missing.emplace(note.begin() + 2, note.end());
  }
  if (!pending.missing) return mismatch;
  return same ? absl::OkStatus()
              : Extended(mismatch, "; barrier() stands for a call that was issued before a loss");
}

absl::Status MendingTeam::Report(const absl::Status& failure, Epoch epoch) {
  if (const std::optional<int> peer = PeerOfLinkFailure(failure)) {
    site_.control->Suspect(Rank{*peer});
    membership_.Use([&](Membership& machine) { machine.Interrupt(epoch, Rank{*peer}); });
  } else if (absl::IsDeadlineExceeded(failure) || absl::IsFailedPrecondition(failure)) {
    membership_.Use([&](Membership& machine) { machine.Fail(epoch, failure); });
  } else if (!absl::IsAborted(failure)) {
    return failure;
  }
  return absl::OkStatus();
}

// No peer may take the restored memory for what it was lent, so the links go first.
absl::Status MendingTeam::RollBack(PendingCall& pending) {
  EndTerm();
  if (!std::exchange(pending.touched, false)) return absl::OkStatus();
  return undo_log_.Restore(pending.call, pending.pager);
}

absl::StatusOr<Outcome> MendingTeam::Conclude(PendingCall& pending, const Step& step) {
  begun_.store(Sequence{NumberOf(step)}, std::memory_order_relaxed);
  completed_.store(Sequence{NumberOf(step)}, std::memory_order_relaxed);
  if (step.kind == Step::Kind::kFail) {
    const absl::Status& failure = step.view->failure;
    Log(site_.settings.rank, failure.message());
    if (const absl::Status restored = RollBack(pending); !restored.ok()) {
      return Unrestored(Quit(restored));
    }
    return absl::IsFailedPrecondition(failure) ? Quit(failure) : failure;
  }
  if (!std::exchange(admitted_, true)) {
    const absl::Status filled = undo_log_.Restore(pending.call, pending.pager);
    if (!filled.ok()) return Unrestored(Quit(filled));
    last_view_ = nullptr;
  }
  if (step.view != last_view_) NoteMembers(step.view);
  if (!pending.missing && OnGpu(pending.call)) {
    if (const absl::Status delivered = DeliverOnGpu(pending); !delivered.ok())
      return Quit(delivered);
  }
  if (!pending.missing) return Outcome{members_};
  const std::string change = pending.missing->empty()
                                 ? "the members have changed"
                                 : absl::StrCat("the job has lost ", NameRanks(*pending.missing));
  return Blaming(absl::UnavailableError(
                     absl::StrCat(change, " since this call was issued; its members are now ",
                                  NameRanks({members_.begin(), members_.end()}))),
                 *pending.missing);
}

// `ringmend run` reads these lines to know who is in the job.
void MendingTeam::NoteMembers(const ViewPtr& view) {
  const auto say = [&](absl::string_view what, const Member& member) {
    Log(site_.settings.rank, absl::StrCat("epoch ", static_cast<uint64_t>(view->epoch),
                                          ": going on ", what, " rank ", ToInt(member.rank)));
  };
  for (const Member& member : last_view_ ? last_view_->members : std::vector<Member>()) {
    if (view->Find(member.rank) == nullptr) say("without", member);
  }
  for (const Member& member : view->members) {
    if (last_view_ ? !last_view_->Has(member) : member.since == view->epoch) {
      say("with a new", member);
    }
  }
  last_view_ = view;
  const std::lock_guard lock(members_mutex_);
  members_ = MembersOf(*view);
}

// Ends the group for this rank, and returns the first cause.
absl::Status MendingTeam::Quit(const absl::Status& cause) {
  if (absl::IsCancelled(cause)) site_.leave(std::string(cause.message()));
  Abort(cause);
  membership_.Leave(std::string(cause.message()));
  return waiter_.status();
}

absl::Status MendingTeam::Oversee(absl::Duration waited) {
  // A worker that slept through its eviction may have no link left whose end would tell it.
  if (absl::Floor(waited, site_.settings.failure_timeout) > pending_->waited) {
    membership_.Use([](Membership& machine) { machine.Inquire(); });
  }
  pending_->waited = waited;
  return pending_->patience.Check(pending_->waited_before + waited, [this] {
    return site_.control->Late(id(), begun(),
                               {communicators_->members.begin(), communicators_->members.end()});
  });
}

void MendingTeam::Disband() {
  membership_.Leave(kFinished);
  membership_.AwaitGone();
  site_.control->Flush();
  membership_.Stop();
  const std::lock_guard lock(running_);
  EndTerm();
}

std::string MendingTeam::Pending() const {
  const Sequence sequence = begun();
  if (sequence == completed() || waiter_.aborted()) return "";
  return absl::StrCat(NameOf(verb_.load(std::memory_order_relaxed)), " (call ",
                      static_cast<uint64_t>(sequence), ")");
}

}  // namespace ringmend
