// The calls of one simulated worker in one group: the production PendingCall, with a model of the
// program and the links around it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "health/membership/pending_call.h"
#include "tests/simulation/checker.h"
#include "tests/simulation/world.h"

namespace ringmend::simulation {

// It makes one call after another. In each attempt it offers its input, adds up every member's in
// place, says that it is prepared, and waits until all have said so. It gets a random distance at
// each step, so any event can come between two of these.
class Caller {
 public:
  Caller(World& world, Checker& checker, Node& node, GroupId group, std::vector<int> known);

  void Act();
  void Idle(int steps) { idle_until_ = world_.now() + steps; }
  void TimeOut();
  // A decision has restarted its group.
  void OnDecision(Sequence cut, const absl::Status& failure);

  GroupId group() const { return group_; }
  Sequence returned() const { return returned_; }
  // The last call whose whole result, or failure, it has had.
  Sequence held() const { return held_; }
  // It will make no more calls, since its worker was suspended or is out of the job.
  bool ended() const { return ended_; }
  bool HasWaitedLong() const { return world_.now() - begun_at_ > kTimeoutTicks * kStepsPerTick; }
  // By rank, the epoch that admitted the last member of that rank that a call has committed with.
  const std::map<int, Epoch>& joined() const { return joined_; }

 private:
  enum class Phase : uint8_t { kIdle, kReading, kFlushing, kDonating, kReconciling, kVoting };

  void Issue();
  void Advance(absl::Status result);
  bool Perform(PendingCall::Action action);
  void BeginExchange(bool empty);
  std::vector<Member> ChooseLearners();
  void BeginVote();
  void End();
  void Work();
  bool Visit(const Member& member);
  bool Read(const Member& member);
  bool AllRanAlike() const;
  void Donate();
  void EndExchange(const absl::Status& result);
  bool Hear(const Member& member, bool said);
  bool Syncs(Sequence call) const { return IsSync(group_, call); }
  bool HasRevoked(Node* peer) const;
  const Member& self() const { return machine_.self(); }

  World& world_;
  Checker& checker_;
  Node& node_;
  Membership& machine_;
  const GroupId group_;
  int idle_until_ = 0;
  bool ended_ = false;
  bool suspended_ = false;  // Its next call must be a sync.

  std::optional<PendingCall> pending_;
  std::vector<int> known_;  // The members as its program knows them, which may be out of date.
  std::map<int, Epoch> joined_;
  Phase phase_ = Phase::kIdle;  // Of the action that is under way.
  absl::Status broken_;         // The link failure that ends that action.
  std::optional<Epoch> open_;
  Step attempt_;
  int begun_at_ = 0;
  Round* round_ = nullptr;
  size_t cursor_ = 0;  // The next member to read or hear from.
  std::vector<Member> learners_;
  std::vector<Member> served_;
  Epoch open_from_{};    // The links of earlier epochs are revoked.
  uint64_t memory_ = 0;  // What its peers see if they read in place.
  uint64_t tensor_ = 0;  // Its program's input, and then the result.
  uint64_t undo_log_ = 0;
  uint64_t state_ = 0;
  Sequence held_{};
  Sequence returned_{};
};

}  // namespace ringmend::simulation
