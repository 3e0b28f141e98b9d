// One simulated worker: the production Membership, with a model of all that surrounds it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "health/membership/membership.h"
#include "tests/simulation/judge.h"
#include "tests/simulation/world.h"

namespace ringmend::simulation {

// Its caller makes one call after another. In each it offers its input, reads every member's, says
// that it is prepared, and waits until all have said so. It moves a random way at each step, so any
// event can come between two of these.
class Node {
 public:
  // With `lends`, peers read this worker's memory in place, and otherwise a copy.
  Node(World& world, Judge& judge, Member self, ViewPtr view, bool lends);

  void Deliver(Message message);
  void Act();

  void Crash() { crashed_ = faulty_ = true; }
  void Freeze(int steps);
  void Thaw() { frozen_until_ = idle_until_ = 0; }
  // Its caller does something else for a while.
  void Dawdle(int steps) { idle_until_ = world_.now() + steps; }
  void Leave();
  void TimeOut();
  void Accuse(Rank rank);
  // Its caller leaves once `call` has returned.
  void FinishAfter(Sequence call) { last_call_ = call; }

  const Member& self() const { return machine_.self(); }
  const Membership& machine() const { return machine_; }
  bool alive() const { return !crashed_ && !machine_.Gone(); }
  bool awake() const { return alive() && world_.now() >= frozen_until_; }
  // Whether it was killed, or frozen for long enough to be lost.
  bool faulty() const { return faulty_; }
  bool leaving() const { return leaving_; }
  Sequence returned() const { return returned_; }

 private:
  enum class Phase : uint8_t { kIdle, kReading, kDonating, kVoting, kWaiting };

  void Flush();
  void Probe();
  void Call();
  void Begin(const Step& step);
  void End(const Step& step);
  void Work();
  bool Read(const Member& member);
  void Donate();
  void Prepare();
  bool Hear(const Member& member, bool said);
  bool Revoked(Epoch epoch) const { return epoch < open_from_; }

  World& world_;
  Judge& judge_;
  Membership machine_;
  const bool lends_;
  const int tick_phase_;

  bool crashed_ = false;
  bool faulty_ = false;
  bool leaving_ = false;
  int frozen_until_ = 0;
  int idle_until_ = 0;
  std::vector<Message> backlog_;  // What came while it was frozen.
  std::vector<int> silence_;      // By incarnation: probes missed in a row.

  Phase phase_ = Phase::kIdle;
  Step attempt_;
  int begun_at_ = 0;
  Round* round_ = nullptr;
  size_t cursor_ = 0;  // The next member to read or hear from.
  std::vector<Member> applicants_;
  std::vector<Member> served_;
  Epoch open_from_{};    // The links of earlier epochs are revoked.
  uint64_t memory_ = 0;  // What its peers see if they read in place.
  uint64_t result_ = 0;
  uint64_t state_ = 0;
  Sequence held_{};  // The last call whose whole result, or failure, it has had.
  Sequence returned_{};
  std::optional<Sequence> last_call_;
};

}  // namespace ringmend::simulation
