// One simulated worker: the production Membership and PendingCall, with a model of all that
// surrounds it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "health/membership/pending_call.h"
#include "tests/simulation/checker.h"
#include "tests/simulation/world.h"

namespace ringmend::simulation {

// Its caller makes one call after another. In each attempt it offers its input, adds up every
// member's in place, says that it is prepared, and waits until all have said so. It gets a random
// distance at each step, so any event can come between two of these.
class Node {
 public:
  // With `lends`, peers read this worker's memory in place, and otherwise a copy.
  Node(World& world, Checker& checker, Member self, ViewPtr view, bool lends);

  void Deliver(MembershipMessage message);
  void Act();

  void Crash() { crashed_ = faulty_ = true; }
  void Freeze(int steps);
  void Thaw() { frozen_until_ = idle_until_ = 0; }
  // Its caller does something else for a while.
  void Idle(int steps) { idle_until_ = world_.now() + steps; }
  void Leave();
  void TimeOut();
  void Accuse(Rank rank);
  // Its caller leaves once `call` has returned.
  void FinishAfter(Sequence call) { last_call_ = call; }

  const Member& self() const { return machine_.self(); }
  const Membership& machine() const { return machine_; }
  bool alive() const { return !crashed_ && !machine_.MayExit(); }
  bool awake() const { return alive() && world_.now() >= frozen_until_; }
  // Whether it was killed, or frozen for long enough to be lost.
  bool faulty() const { return faulty_; }
  bool leaving() const { return leaving_; }
  Sequence returned() const { return returned_; }

 private:
  enum class Phase : uint8_t { kIdle, kReading, kDonating, kReconciling, kVoting };

  void Flush();
  void Probe();
  void Call();
  void Issue();
  void Advance(absl::Status result);
  bool Perform(PendingCall::Action action);
  void BeginExchange(bool empty);
  void BeginVote();
  void End();
  void Work();
  bool Read(const Member& member);
  bool AllRanAlike() const;
  void Donate();
  void EndExchange(const absl::Status& result);
  bool Hear(const Member& member, bool said);
  bool Revoked(Epoch epoch) const { return epoch < open_from_; }

  World& world_;
  Checker& checker_;
  Membership machine_;
  const bool lends_;
  const int tick_phase_;

  bool crashed_ = false;
  bool faulty_ = false;
  bool leaving_ = false;
  int frozen_until_ = 0;
  int idle_until_ = 0;
  std::vector<MembershipMessage> backlog_;  // What came while it was frozen.
  std::vector<int> silence_;                // By incarnation: probes missed in a row.

  std::optional<PendingCall> pending_;
  std::vector<int> known_;      // The members as its caller knows them, which may be out of date.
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
  uint64_t tensor_ = 0;  // Its caller's input, and then the result.
  uint64_t undo_log_ = 0;
  uint64_t state_ = 0;
  Sequence held_{};  // The last call whose whole result, or failure, it has had.
  Sequence returned_{};
  std::optional<Sequence> last_call_;
};

}  // namespace ringmend::simulation
