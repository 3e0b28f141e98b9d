#include "tests/simulation/node.h"

#include <algorithm>
#include <utility>

#include "collectives/base/errors.h"

namespace ringmend::simulation {

Node::Node(World& world, Checker& checker, Member self, ViewPtr view, bool lends)
    : world_(world),
      checker_(checker),
      machine_(std::move(self), std::move(view), kTimeoutTicks),
      lends_(lends),
      tick_phase_(world.random().Below(kStepsPerTick)) {
  for (const Member& member : machine_.view()->members) known_.push_back(ToInt(member.rank));
}

void Node::Deliver(MembershipMessage message) {
  if (!alive()) return;
  if (!awake()) {
    backlog_.push_back(std::move(message));
    return;
  }
  machine_.Receive(message);
  Flush();
}

void Node::Act() {
  if (!awake()) return;
  // After a freeze, the caller's thread may well run before any message is read.
  if (!backlog_.empty() && world_.random().OneIn(4)) {
    for (MembershipMessage& message : std::exchange(backlog_, {})) Deliver(std::move(message));
  }
  if (world_.now() % kStepsPerTick == tick_phase_) {
    Probe();
    if (world_.now() - begun_at_ > kTimeoutTicks * kStepsPerTick) machine_.AskForNewerView();
    machine_.Tick();
  }
  if (world_.now() >= idle_until_ && world_.random().OneIn(2)) Call();
  Flush();
}

void Node::Freeze(int steps) {
  faulty_ |= !awake() || steps > kStepsPerTick;
  frozen_until_ = world_.now() + steps;
}

void Node::Leave() {
  leaving_ = true;
  machine_.Leave({});
  Flush();
}

void Node::TimeOut() {
  if (phase_ == Phase::kIdle || !machine_.ActiveEpoch()) return;
  std::vector<int> late;
  for (const Member& member : attempt_.view->members) {
    Node* peer = world_.Find(member);
    if (peer == nullptr || round_->inputs[ToInt(member.rank)] || peer->returned_ >= attempt_.call)
      continue;
    late.push_back(ToInt(member.rank));
    peer->faulty_ |= world_.ranks() % 2 == 1;  // It may be evicted.
  }
  Advance(Blaming(absl::DeadlineExceededError("late"), late));
  Flush();
}

void Node::Accuse(Rank rank) {
  if (const Member* member = machine_.view()->Find(rank))
    machine_.OnLost(Member(*member), "a mistake");
  Flush();
}

void Node::Flush() {
  for (const ViewPtr& view : machine_.TakeDecisions()) {
    checker_.Learned(self(), view, held_);
    if (!view->failure.ok()) held_ = Next(view->cut);
  }
  for (MembershipMessage& message : machine_.TakeMessages()) {
    auto* promise = std::get_if<MembershipMessage::Promise>(&message.body);
    if (promise != nullptr && world_.Breaks(Mutation::kCutAtMaximum)) {
      // With every other report raised to the coordinator's, the minimum is the higher one.
      promise->report.prepared =
          std::max(promise->report.prepared, world_.At(message.to.rank)->held_);
    }
    world_.Send(std::move(message));
  }
}

void Node::Probe() {
  const ViewPtr view = machine_.view();
  for (const Member& member : view->members) {
    const Node* peer = world_.Find(member);
    const bool connects = world_.Connects(self().rank, member.rank);
    const auto index = static_cast<size_t>(member.incarnation);
    if (index >= silence_.size()) silence_.resize(index + 1);
    int& missed = silence_[index];
    missed = peer != nullptr && peer->awake() && connects ? 0 : missed + 1;
    if (missed > kTimeoutTicks || (peer == nullptr && connects))
      machine_.OnLost(member, "no answer");
  }
}

void Node::Call() {
  if (!pending_) Issue();
  if (phase_ == Phase::kIdle) return Advance(absl::OkStatus());
  const bool active = machine_.ActiveEpoch() == attempt_.view->epoch;
  const bool open = machine_.view() == attempt_.view && !machine_.out();
  if (active || (open && world_.Breaks(Mutation::kWorkAfterReporting))) return Work();
  Advance(absl::AbortedError("the epoch is over"));
}

void Node::Issue() {
  const Sequence call = Next(returned_);
  const bool sums = !IsSync(call) && machine_.learner() == nullptr;
  tensor_ = InputOf(self(), call);
  pending_.emplace(CallInfo{.needs_issued_members = sums && NeedsIssuedMembers(call),
                            .issued = known_,
                            .overwrites_input = sums,
                            .evicts_late = world_.ranks() % 2 == 1},
                   open_);
}

// Gives PendingCall the result of its last action, and performs the next ones until one takes time.
void Node::Advance(absl::Status result) {
  phase_ = Phase::kIdle;
  while (Perform(pending_->Next(machine_, std::exchange(result, absl::OkStatus())))) continue;
}

// True if the action is done at once, and the call goes on.
bool Node::Perform(PendingCall::Action action) {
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
    case Action::kLeftJob:
      open_from_ = Epoch{UINT64_MAX};
      Idle(1 << 20);
      break;
    case Action::kWait:
      break;
  }
  return false;
}

void Node::BeginExchange(bool empty) {
  attempt_ = pending_->step();
  begun_at_ = world_.now();
  round_ = &world_.RoundOf(attempt_.view->epoch, attempt_.call);
  round_->inputs[ToInt(self().rank)] = memory_ = tensor_;
  round_->ran_empty[ToInt(self().rank)] = empty;
  cursor_ = 0;
  held_ = returned_;
  phase_ = Phase::kReading;
  learners_.clear();
  served_.clear();
  if (IsSync(attempt_.call) && attempt_.view->Donor().Is(self())) {
    learners_ = machine_.LearnersToServe();
    round_->admitting = !learners_.empty();
  }
}

void Node::BeginVote() {
  round_->prepared[ToInt(self().rank)] = true;
  phase_ = Phase::kVoting;
  cursor_ = 0;
  if (world_.Breaks(Mutation::kReturnWhenPrepared)) machine_.AllPrepared(attempt_.view->epoch);
}

void Node::End() {
  const Step step = pending_->step();
  const bool committed = step.kind == Step::Kind::kCommit;
  const bool ran_empty = committed && pending_->missing().has_value();
  pending_.reset();
  memory_ = 0;
  if (committed && !IsSync(step.call) && !ran_empty) state_ = Mix(state_ + tensor_);
  checker_.Returned(self(), step, ran_empty, tensor_, state_);
  returned_ = step.call;
  // A caller that has not waited for this call issues the next one under the old members.
  if (committed && !world_.random().OneIn(4)) {
    known_.clear();
    for (const Member& member : step.view->members) known_.push_back(ToInt(member.rank));
  }
  Idle(world_.random().Below(kStepsPerTick / 3));
  if (last_call_ && step.call >= *last_call_) Leave();
}

void Node::Work() {
  const std::vector<Member>& members = attempt_.view->members;
  if (phase_ == Phase::kDonating) return Donate();
  for (int n = 1 + world_.random().Below(2 * world_.ranks()); n > 0 && cursor_ < members.size();
       --n) {
    const Member& member = members[cursor_];
    const int rank = ToInt(member.rank);
    const bool done = phase_ == Phase::kReading  ? Read(member)
                      : phase_ == Phase::kVoting ? Hear(member, round_->prepared[rank])
                                                 : Hear(member, !round_->notes[rank].empty());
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
    phase_ = Phase::kDonating;
    return;
  }
  // Real members compare signatures before they write anything.
  tensor_ = *round_->inputs[ToInt(self().rank)];
  Advance(mismatch);
}

bool Node::AllRanAlike() const {
  return std::ranges::all_of(attempt_.view->members, [&](const Member& member) {
    return round_->ran_empty[ToInt(member.rank)] == round_->ran_empty[ToInt(self().rank)];
  });
}

bool Node::Read(const Member& member) {
  const std::optional<uint64_t>& input = round_->inputs[ToInt(member.rank)];
  if (!Hear(member, input.has_value())) return false;
  if (member.Is(self()) || IsSync(attempt_.call) || round_->ran_empty[ToInt(self().rank)])
    return true;
  const Node* peer = world_.Find(member);
  if (peer == nullptr || !peer->lends_) {
    tensor_ += input.value_or(0);
    return true;
  }
  tensor_ += peer->memory_;
  if (peer->Revoked(attempt_.view->epoch) && !world_.Breaks(Mutation::kSkipRevocationCheck)) {
    broken_ = LinkFailure(ToInt(member.rank), "it was revoked");
    return false;
  }
  return true;
}

// What a member has `said` may still be read after it has gone, or else the link breaks first.
bool Node::Hear(const Member& member, bool said) {
  if (!world_.Passes(member.rank, self().rank)) return false;
  const Node* peer = world_.Find(member);
  const bool closed = peer == nullptr || peer->Revoked(attempt_.view->epoch);
  if (said && !(closed && world_.random().OneIn(4))) return true;
  if (closed) {
    if (peer == nullptr) machine_.OnLost(member, "its link broke");
    broken_ = LinkFailure(ToInt(member.rank), "its link broke");
  }
  return false;
}

// Each visit begins or ends the transfer to one learner.
void Node::Donate() {
  if (learners_.empty()) return EndExchange(absl::OkStatus());
  const Member member = learners_.back();
  const Epoch epoch = attempt_.view->epoch;
  Node* node = world_.Find(member);
  const bool reached =
      node != nullptr && node->awake() && world_.Connects(self().rank, member.rank);
  Learner* learner = reached ? node->machine_.learner() : nullptr;
  if (learner != nullptr && learner->BeginTransfer(epoch)) {
    node->state_ = 0;
    return;
  }
  if (learner != nullptr && learner->FinishTransfer(epoch)) {
    node->state_ = state_;
    node->held_ = attempt_.call;
    served_.push_back(member);
  } else {
    machine_.DropLearner(member);
  }
  learners_.pop_back();
}

void Node::EndExchange(const absl::Status& result) {
  if (result.ok()) held_ = attempt_.call;
  if (round_->admitting.value_or(false)) pending_->SetLearners(served_);
  if (result.ok() && world_.Breaks(Mutation::kWorkAfterReporting))
    round_->prepared[ToInt(self().rank)] = true;
  Advance(result);
}

}  // namespace ringmend::simulation
