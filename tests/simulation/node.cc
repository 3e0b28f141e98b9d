#include "tests/simulation/node.h"

#include <algorithm>
#include <utility>

namespace ringmend::simulation {

Node::Node(World& world, Judge& judge, Member self, ViewPtr view, bool lends)
    : world_(world),
      judge_(judge),
      machine_(std::move(self), std::move(view), kPatience),
      lends_(lends),
      tick_phase_(world.random().Below(kStepsPerTick)) {}

void Node::Deliver(Message message) {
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
  // After a freeze, the caller's thread may well run before any news is read.
  if (!backlog_.empty() && world_.random().OneIn(4)) {
    for (Message& message : std::exchange(backlog_, {})) Deliver(std::move(message));
  }
  if (world_.now() % kStepsPerTick == tick_phase_) {
    Probe();
    if (world_.now() - begun_at_ > kPatience * kStepsPerTick) machine_.Inquire();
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
  machine_.Leave("it has finished");
  Flush();
}

void Node::TimeOut() {
  if (phase_ == Phase::kIdle || !machine_.Working()) return;
  machine_.Fail(attempt_.view->epoch, absl::DeadlineExceededError("late"));
  Flush();
}

void Node::Accuse(Rank rank) {
  if (const Member* member = machine_.view()->Find(rank))
    machine_.Lose(Member(*member), "a mistake");
  Flush();
}

void Node::Flush() {
  for (const ViewPtr& view : machine_.TakeDecisions()) {
    judge_.Learned(self(), view, held_);
    if (!view->failure.ok()) held_ = Next(view->cut);
  }
  for (Message& message : machine_.TakeMessages()) {
    auto* promise = std::get_if<Message::Promise>(&message.body);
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
    if (missed > kPatience || (peer == nullptr && connects)) machine_.Lose(member, "no answer");
  }
}

void Node::Call() {
  const Step step = machine_.Next();
  if (step.kind == Step::Kind::kCommit || step.kind == Step::Kind::kFail) {
    End(step);
  } else if (step.kind == Step::Kind::kOut) {
    open_from_ = Epoch{UINT64_MAX};
    memory_ = 0;
    Dawdle(1 << 20);
  } else if (step.kind == Step::Kind::kRun &&
             (phase_ == Phase::kIdle || step.view != attempt_.view)) {
    Begin(step);
  } else if (phase_ != Phase::kIdle && (machine_.Working() == attempt_.view->epoch ||
                                        world_.Breaks(Mutation::kWorkAfterReporting))) {
    Work();
  }
}

void Node::Begin(const Step& step) {
  open_from_ = step.view->epoch;
  attempt_ = step;
  begun_at_ = world_.now();
  round_ = &world_.RoundOf(step.view->epoch, step.call);
  memory_ = InputOf(self(), step.call);
  round_->inputs[ToInt(self().rank)] = memory_;
  result_ = cursor_ = 0;
  held_ = returned_;
  phase_ = Phase::kReading;
  applicants_.clear();
  served_.clear();
  if (IsSync(step.call) && step.view->Donor().Is(self())) {
    applicants_ = machine_.Applicants();
    round_->admitting = !applicants_.empty();
  }
}

void Node::End(const Step& step) {
  open_from_ = machine_.view()->epoch;
  memory_ = 0;
  if (step.kind == Step::Kind::kCommit && !IsSync(step.call)) state_ = Mix(state_ + result_);
  judge_.Returned(self(), step, result_, state_);
  returned_ = step.call;
  phase_ = Phase::kIdle;
  Dawdle(world_.random().Below(kStepsPerTick / 3));
  if (last_call_ && step.call >= *last_call_) Leave();
}

void Node::Work() {
  const std::vector<Member>& members = attempt_.view->members;
  if (phase_ == Phase::kDonating) return Donate();
  if (phase_ == Phase::kWaiting) return;
  for (int n = 1 + world_.random().Below(2 * world_.ranks()); n > 0 && cursor_ < members.size();
       --n) {
    const Member& member = members[cursor_];
    const bool done = phase_ == Phase::kReading
                          ? Read(member)
                          : Hear(member, round_->prepared[ToInt(member.rank)]);
    if (!done) return;
    ++cursor_;
  }
  if (cursor_ < members.size()) return;
  if (phase_ == Phase::kReading) {
    phase_ = Phase::kDonating;
  } else {
    phase_ = Phase::kWaiting;
    machine_.AllPrepared(attempt_.view->epoch);
  }
}

bool Node::Read(const Member& member) {
  const std::optional<uint64_t>& input = round_->inputs[ToInt(member.rank)];
  if (!Hear(member, input.has_value())) return false;
  const Node* peer = world_.Find(member);
  if (peer == nullptr || !peer->lends_) {
    result_ += input.value_or(0);
    return true;
  }
  result_ += peer->memory_;
  if (peer->Revoked(attempt_.view->epoch) && !world_.Breaks(Mutation::kSkipRevocationCheck)) {
    machine_.Interrupt(attempt_.view->epoch, member.rank);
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
    if (peer == nullptr) machine_.Lose(member, "its link broke");
    machine_.Interrupt(attempt_.view->epoch, member.rank);
  }
  return false;
}

// Each visit begins or ends the transfer to one applicant.
void Node::Donate() {
  if (applicants_.empty()) return Prepare();
  const Member applicant = applicants_.back();
  const Epoch epoch = attempt_.view->epoch;
  Node* node = world_.Find(applicant);
  const bool reached =
      node != nullptr && node->awake() && world_.Connects(self().rank, applicant.rank);
  Learner* learner = reached ? node->machine_.learner() : nullptr;
  if (learner != nullptr && learner->BeginStaging(epoch)) {
    node->state_ = 0;
    return;
  }
  if (learner != nullptr && learner->FinishStaging(epoch)) {
    node->state_ = state_;
    node->held_ = attempt_.call;
    served_.push_back(applicant);
  } else {
    machine_.Dismiss(applicant);
  }
  applicants_.pop_back();
}

void Node::Prepare() {
  const Epoch epoch = attempt_.view->epoch;
  held_ = attempt_.call;
  const bool allowed = round_->admitting.value_or(false) ? machine_.PrepareAdmission(epoch, served_)
                                                         : machine_.Prepare(epoch);
  if (!allowed && !world_.Breaks(Mutation::kWorkAfterReporting)) return;
  round_->prepared[ToInt(self().rank)] = true;
  phase_ = Phase::kVoting;
  cursor_ = 0;
  if (world_.Breaks(Mutation::kReturnWhenPrepared)) machine_.AllPrepared(epoch);
}

}  // namespace ringmend::simulation
