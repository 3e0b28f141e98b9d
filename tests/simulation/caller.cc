#include "tests/simulation/caller.h"

#include <algorithm>
#include <utility>

#include "collectives/base/errors.h"
#include "tests/simulation/node.h"

namespace ringmend::simulation {

Caller::Caller(World& world, Checker& checker, Node& node, GroupId group, std::vector<int> known)
    : world_(world),
      checker_(checker),
      node_(node),
      machine_(node.machine()),
      group_(group),
      known_(std::move(known)) {}

void Caller::Act() {
  if (ended_ || world_.now() < idle_until_) return;
  if (!pending_) Issue();
  if (phase_ == Phase::kIdle) return Advance(absl::OkStatus());
  const bool open = machine_.view() == attempt_.view && !machine_.out();
  if (machine_.MayRun(group_, attempt_.view->epoch) ||
      (open && world_.Breaks(Mutation::kWorkAfterReporting)))
    return Work();
  Advance(absl::AbortedError("the epoch is over"));
}

void Caller::TimeOut() {
  if (phase_ == Phase::kIdle || !machine_.MayRun(group_, attempt_.view->epoch)) return;
  std::vector<int> late;
  for (const Member& member : attempt_.view->members) {
    Node* peer = world_.Find(member);
    if (peer == nullptr || round_->inputs[ToInt(member.rank)]) continue;
    const Caller* caller = peer->CallerOf(group_);
    if (caller != nullptr && caller->returned_ >= attempt_.call) continue;
    late.push_back(ToInt(member.rank));
    if (world_.ranks() % 2 == 1) peer->MarkFaulty();  // It may be evicted.
  }
  checker_.Disturbed(group_, attempt_.view->epoch);
  Advance(Blaming(absl::DeadlineExceededError("late"), late));
}

void Caller::OnDecision(Sequence cut, const absl::Status& failure) {
  if (cut > held_) {
    checker_.ReportViolation(self(), "lacks the result of a call that stands");
  }
  if (!failure.ok()) held_ = Next(cut);
}

void Caller::Issue() {
  const Sequence call = Next(returned_);
  const bool is_new =
      group_ == kWorldGroup && returned_ == Sequence{} && !machine_.view()->Has(self());
  const bool syncs = Syncs(call) || suspended_ || is_new;
  tensor_ = InputOf(self(), group_, call);
  pending_.emplace(CallInfo{.group = group_,
                            .admits = syncs,
                            .needs_issued_members = !syncs && NeedsIssuedMembers(call),
                            .issued = known_,
                            .overwrites_input = !syncs,
                            .evicts_late = world_.ranks() % 2 == 1},
                   open_);
}

// Gives PendingCall the result of its last action, and performs the next ones until one takes time.
void Caller::Advance(absl::Status result) {
  phase_ = Phase::kIdle;
  while (Perform(pending_->Next(machine_, std::exchange(result, absl::OkStatus())))) continue;
}

// True if the action is done at once, and the call goes on.
bool Caller::Perform(PendingCall::Action action) {
  using Action = PendingCall::Action;
  switch (action) {
    case Action::kOpenLinks:
      open_from_ = *(open_ = pending_->step().view->epoch);
      return true;
    case Action::kSaveInput:
      undo_log_ = tensor_;
      return true;
    case Action::kCloseLinks:
      open_from_ = Next(*std::exchange(open_, std::nullopt));
      return true;
    case Action::kRestoreInput:
      if (!world_.Breaks(Mutation::kSkipRestore)) tensor_ = undo_log_;
      memory_ = 0;
      return true;
    case Action::kLeave:
      return true;
    case Action::kExchange:
    case Action::kExchangeEmpty:
      BeginExchange(action == Action::kExchangeEmpty);
      break;
    case Action::kReconcile:
      round_->notes[ToInt(self().rank)] = pending_->ReconcilePayload();
      phase_ = Phase::kReconciling;
      cursor_ = 0;
      break;
    case Action::kVote:
      BeginVote();
      break;
    case Action::kCommit:
    case Action::kFail:
      End();
      break;
    case Action::kSuspended:
      if (tensor_ != InputOf(self(), group_, Next(returned_)))
        checker_.ReportViolation(self(), "was suspended with a changed input");
      pending_.reset();
      (group_ == kWorldGroup ? suspended_ : ended_) = true;
      break;
    case Action::kLeftJob:
      open_from_ = Epoch{UINT64_MAX};
      ended_ = true;
      break;
    case Action::kAwaitState:
    case Action::kWait:
      break;
  }
  return false;
}

void Caller::BeginExchange(bool empty) {
  attempt_ = pending_->step();
  begun_at_ = world_.now();
  // A member sends only to those in its own view. A rank that does not know of its eviction may
  // have started a subgroup with other members than the survivors have, and so hears none of them.
  auto links = static_cast<uint64_t>(group_);
  for (const Member& member : attempt_.view->members) links = Mix(Mix(links) + ToInt(member.rank));
  round_ = &world_.RoundOf(GroupId{links}, attempt_.view->epoch, attempt_.call);
  round_->inputs[ToInt(self().rank)] = memory_ = tensor_;
  round_->ran_empty[ToInt(self().rank)] = empty;
  cursor_ = 0;
  held_ = returned_;
  phase_ = Phase::kReading;
  learners_.clear();
  served_.clear();
  if (Syncs(attempt_.call) && attempt_.view->Donor().Is(self())) {
    learners_ = ChooseLearners();
    round_->admitting = !learners_.empty();
  }
}

std::vector<Member> Caller::ChooseLearners() {
  if (!world_.Breaks(Mutation::kAdmitAllAtOnce)) return machine_.LearnersToServe();
  std::vector<Member> all;
  for (int rank = 0; rank < world_.ranks(); ++rank) {
    Node* node = world_.At(Rank{rank});
    if (node != nullptr && node->machine().learner() != nullptr) all.push_back(node->self());
  }
  return all;
}

void Caller::BeginVote() {
  round_->prepared[ToInt(self().rank)] = true;
  phase_ = Phase::kVoting;
  cursor_ = 0;
  if (world_.Breaks(Mutation::kReturnWhenPrepared))
    machine_.AllPrepared(group_, attempt_.view->epoch);
}

void Caller::End() {
  const Step step = pending_->step();
  const bool committed = step.kind == Step::Kind::kCommit;
  const bool ran_empty = committed && pending_->missing().has_value();
  pending_.reset();
  memory_ = 0;
  if (committed && !Syncs(step.call) && !ran_empty) state_ = Mix(state_ + tensor_);
  checker_.Returned(self(), group_, step, ran_empty, tensor_, state_);
  returned_ = step.call;
  suspended_ = false;
  if (committed) {
    for (const Member& member : step.view->members) joined_[ToInt(member.rank)] = member.since;
  }
  // A caller that has not waited for this call issues the next one under the old members.
  if (committed && !world_.random().OneIn(4)) {
    known_.clear();
    for (const Member& member : step.view->members) known_.push_back(ToInt(member.rank));
  }
  Idle(world_.random().Below(kStepsPerTick / 3));
}

void Caller::Work() {
  const std::vector<Member>& members = attempt_.view->members;
  if (phase_ == Phase::kDonating) return Donate();
  for (int n = 1 + world_.random().Below(2 * world_.ranks()); n > 0 && cursor_ < members.size();
       --n) {
    const bool done = Visit(members[cursor_]);
    if (!broken_.ok()) return Advance(std::exchange(broken_, absl::OkStatus()));
    if (!done) return;
    ++cursor_;
  }
  if (cursor_ < members.size()) return;
  if (phase_ == Phase::kVoting) return Advance(absl::OkStatus());
  const absl::Status mismatch = absl::FailedPreconditionError("the signatures differ");
  if (phase_ == Phase::kReconciling) {
    std::vector<std::vector<int32_t>> notes;
    for (const Member& member : members) notes.push_back(round_->notes[ToInt(member.rank)]);
    return EndExchange(world_.Breaks(Mutation::kSkipReconcile) ? mismatch
                                                               : pending_->Reconcile(notes));
  }
  if (AllRanAlike()) {
    // An exchange is not over until the memory that it lent has been read.
    round_->has_read[ToInt(self().rank)] = true;
    phase_ = phase_ == Phase::kReading && node_.lends() ? Phase::kFlushing : Phase::kDonating;
    cursor_ = 0;
    return;
  }
  // Real members compare signatures before they write anything.
  tensor_ = *round_->inputs[ToInt(self().rank)];
  Advance(mismatch);
}

// Whether this phase is done with `member`.
bool Caller::Visit(const Member& member) {
  const int rank = ToInt(member.rank);
  if (phase_ == Phase::kReading) return Read(member);
  if (phase_ == Phase::kFlushing) return Hear(member, round_->has_read[rank]);
  return Hear(member,
              phase_ == Phase::kVoting ? round_->prepared[rank] : !round_->notes[rank].empty());
}

bool Caller::AllRanAlike() const {
  return std::ranges::all_of(attempt_.view->members, [&](const Member& member) {
    return round_->ran_empty[ToInt(member.rank)] == round_->ran_empty[ToInt(self().rank)];
  });
}

bool Caller::Read(const Member& member) {
  const std::optional<uint64_t>& input = round_->inputs[ToInt(member.rank)];
  if (!Hear(member, input.has_value())) return false;
  if (member.Is(self()) || Syncs(attempt_.call) || round_->ran_empty[ToInt(self().rank)])
    return true;
  Node* peer = world_.Find(member);
  if (peer == nullptr || !peer->lends()) {
    tensor_ += input.value_or(0);
    return true;
  }
  const Caller* lender = peer->CallerOf(group_);
  tensor_ += lender != nullptr ? lender->memory_ : 0;
  if (HasRevoked(peer) && !world_.Breaks(Mutation::kSkipRevocationCheck)) {
    checker_.Disturbed(group_, attempt_.view->epoch);
    broken_ = LinkFailure(ToInt(member.rank), "it was revoked");
    return false;
  }
  return true;
}

bool Caller::HasRevoked(Node* peer) const {
  if (peer == nullptr || peer->HasClosed(group_)) return true;
  const Caller* caller = peer->CallerOf(group_);
  return caller != nullptr && attempt_.view->epoch < caller->open_from_;
}

// What a member has `said` may still be read after it has gone, or else the link breaks first.
bool Caller::Hear(const Member& member, bool said) {
  if (!world_.Passes(member.rank, self().rank)) return false;
  Node* peer = world_.Find(member);
  const bool closed = HasRevoked(peer);
  if (said && !(closed && world_.random().OneIn(4))) return true;
  if (closed) {
    if (peer == nullptr) machine_.OnLost(member, "its link broke");
    // The notice of a close may come before the link breaks, or after.
    if (peer != nullptr && peer->HasClosed(group_) && !said && world_.random().OneIn(2))
      machine_.Interrupt(group_, attempt_.view->epoch, {.closed = {member.rank}});
    checker_.Disturbed(group_, attempt_.view->epoch);
    broken_ = LinkFailure(ToInt(member.rank), "its link broke");
  }
  return false;
}

// Each visit begins or ends the transfer to one learner.
void Caller::Donate() {
  if (learners_.empty()) return EndExchange(absl::OkStatus());
  const Member member = learners_.back();
  const Epoch epoch = attempt_.view->epoch;
  Node* node = world_.Find(member);
  const bool reached =
      node != nullptr && node->awake() && world_.Connects(self().rank, member.rank);
  Learner* learner = reached ? node->machine().learner() : nullptr;
  if (learner != nullptr && learner->BeginTransfer(epoch)) {
    node->CallerOf(group_)->state_ = 0;
    return;
  }
  if (learner != nullptr && learner->FinishHandoff(epoch)) {
    node->CallerOf(group_)->state_ = state_;
    node->CallerOf(group_)->held_ = attempt_.call;
    served_.push_back(member);
  } else {
    machine_.DropLearner(member);
  }
  learners_.pop_back();
}

void Caller::EndExchange(const absl::Status& result) {
  if (result.ok()) held_ = attempt_.call;
  if (round_->admitting.value_or(false)) pending_->SetLearners(served_);
  if (result.ok() && world_.Breaks(group_ == kWorldGroup ? Mutation::kWorkAfterReporting
                                                         : Mutation::kSubgroupVoteAfterReporting))
    round_->prepared[ToInt(self().rank)] = true;
  Advance(result);
}

}  // namespace ringmend::simulation
