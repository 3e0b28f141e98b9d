#include "server/team_mending.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <set>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/errors.h"
#include "collectives/signature.h"

namespace ringmend {
namespace {

// Too many to ride with the roll call.
constexpr int64_t kProofElements = 8192;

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
    : Team(site),
      site_(site),
      council_(site.settings, *site.control, site.mesh.card(), site.cards, waiter_),
      admitted_(council_.Use([](Membership& machine) { return machine.newcomer() == nullptr; })),
      last_view_(council_.Use([](Membership& machine) { return machine.view(); })) {
  std::set<int> ranks = {site.settings.rank};
  for (const Card& card : site.cards) ranks.insert(ToInt(card.rank));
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
  Errand errand{call, pager, Patience(site_.settings, call)};
  absl::StatusOr<Outcome> outcome = Pursue(errand);
  if (outcome.ok()) return outcome;
  return Extended(outcome.status(), absl::StrCat("; in call ", static_cast<uint64_t>(sequence),
                                                 ", ", Describe(call)));
}

absl::Status MendingTeam::Prove() {
  const std::lock_guard lock(running_);
  // Verdicts that came before there was a council are now reached again.
  site_.control->SetMembers(site_.cards);
  if (!admitted_) return absl::OkStatus();
  std::vector<int32_t> ones(kProofElements, 1);
  const Call call{.verb = Verb::kAllReduce,
                  .timeout = site_.settings.join_timeout,
                  .outputs = {Tensor(ones.data(), DType::kInt32, {kProofElements})}};
  Errand errand{call, nullptr, Patience(site_.settings, call)};
  RINGMEND_TRY(Pursue(errand).status());
  if (std::ranges::count(ones, std::ssize(members_)) == kProofElements) return absl::OkStatus();
  return Quit(absl::DataLossError("the first all-reduce gave a wrong sum"));
}

// Does what the machine says until the call has an outcome, or this rank cannot go on.
absl::StatusOr<Outcome> MendingTeam::Pursue(Errand& errand) {
  errand_ = &errand;
  waiter_.Restart();
  absl::Status status;
  while (status.ok() && !waiter_.aborted()) {
    const Step step = council_.Use([](Membership& machine) { return machine.Next(); });
    switch (step.kind) {
      case Step::Kind::kWait:
        status = admitted_ ? waiter_.Sleep() : AwaitState(errand);
        break;
      case Step::Kind::kRun:
        status = Attempt(errand, step);
        break;
      case Step::Kind::kOut:
        status = council_.eviction();
        status.Update(absl::CancelledError("this rank has left"));
        break;
      case Step::Kind::kCommit:
      case Step::Kind::kFail:
        return Conclude(errand, step);
    }
  }
  const absl::Status cause = Quit(status.ok() ? waiter_.status() : status);
  return RollBack(errand).ok() ? cause : Unrestored(cause);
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
  site_.mesh.DiscardBefore(channel);
  auto waiter = std::make_shared<Waiter>([this](absl::Duration waited) { return Oversee(waited); });
  const auto open = [this, view, channel, &waiter = *waiter](int rank) {
    return site_.mesh.Open(*site_.control, CardOf(*view->Find(Rank{rank})), channel, waiter);
  };
  const Members members = MembersOf(*view);
  auto host =
      std::make_unique<HostCommunicator>(site_.mesh.Place(members, CardsOf(*view)), open, *waiter);
  council_.Guard(view->epoch, waiter);
  term_ = Term{view, members, std::move(waiter), std::move(host)};
  return absl::OkStatus();
}

void MendingTeam::EndTerm() {
  if (term_) term_->host->Revoke();
  term_.reset();
}

// An error means that this rank cannot go on. Anything less is the machine's to deal with.
absl::Status MendingTeam::Attempt(Errand& errand, const Step& step) {
  const Epoch epoch = step.view->epoch;
  if (!term_ || term_->view->epoch != epoch) {
    RINGMEND_TRY(RollBack(errand));
    RINGMEND_TRY(Enter(step.view));
  }
  errand.waited_before += std::exchange(errand.waited, {});
  std::optional<std::vector<Member>> admitted;
  absl::Status status = errand.call.verb == Verb::kSync ? Sync(errand, NumberOf(step), admitted)
                                                        : Exchange(errand, NumberOf(step));
  if (absl::IsFailedPrecondition(status)) status = Reconcile(errand, NumberOf(step), status);
  if (!status.ok()) return Report(status, epoch);

  const bool prepared = council_.Use([&](Membership& machine) {
    return admitted ? machine.PrepareAdmission(epoch, *admitted) : machine.Prepare(epoch);
  });
  if (!prepared) return absl::OkStatus();
  status = term_->host->Agree(kVote, NumberOf(step));
  if (!status.ok()) return Report(status, epoch);
  council_.Use([epoch](Membership& machine) { machine.AllPrepared(epoch); });
  return absl::OkStatus();
}

absl::Status MendingTeam::Exchange(Errand& errand, uint64_t number) {
  const Call& call = errand.call;
  const Members& issued = call.issued ? *call.issued : members_;
  errand.missing.reset();
  if (!CanRunAmong(call, issued, term_->members)) {
    errand.missing = Difference(issued, term_->members);
    return term_->host->Agree({.tag = GistOf(call)}, number);
  }
  if (OnGpu(call)) return ExchangeOnGpu(call, number);
  if (Overwrites(call, site_.settings.rank)) {
    RINGMEND_TRY(snapshot_.Take(call, errand.pager));
    errand.touched = true;
  }
  return term_->host->Attempt(call, number, errand.pager);
}

// NCCL works on a copy, so there is nothing to roll back.
absl::Status MendingTeam::ExchangeOnGpu(const Call& call, uint64_t number) {
  if (!term_->gpu) {
    const View& view = *term_->view;
    term_->gpu = site_.gpus.NewCommunicator(
        {id(), static_cast<uint64_t>(view.epoch), term_->members, CardsOf(view)}, *term_->host,
        *term_->waiter);
  }
  const absl::StatusOr<Call> staged = gpu_stage_.Load(call, site_.settings.rank);
  return staged.ok() ? term_->gpu->RunToEnd(*staged, number) : staged.status();
}

absl::Status MendingTeam::DeliverOnGpu(const Errand& errand) {
  RINGMEND_TRY(gpu_stage_.Store(errand.call, site_.settings.rank));
  // A daemon's trainer has other streams, which do not follow this copy.
  if (errand.pager == nullptr) return absl::OkStatus();
  return gpu_stage_.gpu().Synchronize(errand.call.tensor(0).stream);
}

// Ranks that wait for their calls at different times can issue one under different members. If
// any of them ran it as an empty call, it is that for all, provided that all meant the same call.
absl::Status MendingTeam::Reconcile(Errand& errand, uint64_t number, const absl::Status& mismatch) {
  // The gist, whether it ran empty, and the missing ranks.
  std::vector<int32_t> note = {GistOf(errand.call), errand.missing ? 1 : 0};
  if (errand.missing) note.insert(note.end(), errand.missing->begin(), errand.missing->end());
  RINGMEND_TRY(term_->host->Agree(kReconcile, number, std::as_bytes(std::span(note))));
  bool same = true;
  errand.missing.reset();
  for (size_t index = 0; index < term_->members.size(); ++index) {
    const Bytes theirs = term_->host->NoteOf(index);
    note.resize(theirs.size() / sizeof(int32_t));
    if (note.size() < 2) return LinkFailure(term_->members[index], "its note is too short");
    std::memcpy(note.data(), theirs.data(), note.size() * sizeof(int32_t));
    same &= note[0] == GistOf(errand.call);
    if (note[1] != 0 && !errand.missing) errand.missing.emplace(note.begin() + 2, note.end());
  }
  if (!errand.missing) return mismatch;
  return same ? absl::OkStatus()
              : Extended(mismatch, "; barrier() stands for a call that was issued before a loss");
}

absl::Status MendingTeam::Report(const absl::Status& failure, Epoch epoch) {
  if (const std::optional<int> peer = PeerOfLinkFailure(failure)) {
    site_.control->Suspect(Rank{*peer});
    council_.Use([&](Membership& machine) { machine.Interrupt(epoch, Rank{*peer}); });
  } else if (absl::IsDeadlineExceeded(failure) || absl::IsFailedPrecondition(failure)) {
    council_.Use([&](Membership& machine) { machine.Fail(epoch, failure); });
  } else if (!absl::IsAborted(failure)) {
    return failure;
  }
  return absl::OkStatus();
}

// No peer may take the restored memory for what it was lent, so the links go first.
absl::Status MendingTeam::RollBack(Errand& errand) {
  EndTerm();
  if (!std::exchange(errand.touched, false)) return absl::OkStatus();
  return snapshot_.Restore(errand.call, errand.pager);
}

absl::StatusOr<Outcome> MendingTeam::Conclude(Errand& errand, const Step& step) {
  begun_.store(Sequence{NumberOf(step)}, std::memory_order_relaxed);
  completed_.store(Sequence{NumberOf(step)}, std::memory_order_relaxed);
  if (step.kind == Step::Kind::kFail) {
    const absl::Status& failure = step.view->failure;
    Log(site_.settings.rank, failure.message());
    if (const absl::Status restored = RollBack(errand); !restored.ok()) {
      return Unrestored(Quit(restored));
    }
    return absl::IsFailedPrecondition(failure) ? Quit(failure) : failure;
  }
  if (!std::exchange(admitted_, true)) {
    const absl::Status filled = snapshot_.Restore(errand.call, errand.pager);
    if (!filled.ok()) return Unrestored(Quit(filled));
    last_view_ = nullptr;
  }
  if (step.view != last_view_) NoteMembers(step.view);
  if (!errand.missing && OnGpu(errand.call)) {
    if (const absl::Status delivered = DeliverOnGpu(errand); !delivered.ok())
      return Quit(delivered);
  }
  if (!errand.missing) return Outcome{members_};
  const std::string change = errand.missing->empty()
                                 ? "the members have changed"
                                 : absl::StrCat("the job has lost ", NameRanks(*errand.missing));
  return Blaming(absl::UnavailableError(
                     absl::StrCat(change, " since this call was issued; its members are now ",
                                  NameRanks({members_.begin(), members_.end()}))),
                 *errand.missing);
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
  council_.Leave(std::string(cause.message()));
  return waiter_.status();
}

absl::Status MendingTeam::Oversee(absl::Duration waited) {
  // A worker that slept through its eviction may have no link left whose end would tell it.
  if (absl::Floor(waited, site_.settings.failure_timeout) > errand_->waited) {
    council_.Use([](Membership& machine) { machine.Inquire(); });
  }
  errand_->waited = waited;
  return errand_->patience.Check(errand_->waited_before + waited, [this] {
    return site_.control->Late(id(), begun(), {term_->members.begin(), term_->members.end()});
  });
}

void MendingTeam::Disband() {
  council_.Leave(kFinished);
  council_.AwaitGone();
  site_.control->Flush();
  council_.Stop();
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
