// One member's part in choosing the successor of one epoch: single-decree Paxos.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "health/membership/view.h"

namespace ringmend {

// Members talk to one coordinator, normally the lowest live rank, so a regroup takes a few messages
// for each member. Safety does not depend on there being only one.
//
// Time is counted in ticks, so a worker that was paused blames no one for the pause. `patience` is
// the failure timeout in ticks.
class ViewChange {
 public:
  // `report` is from a member that has stopped. Nothing is sent before the first event.
  ViewChange(ViewPtr view, Report report, int patience, Outbox& outbox);

  // Asks the coordinator to begin, unless that has been done or it has begun already.
  void Start();
  // The message must be of this epoch, and from one of its members.
  void Receive(const Message& message);
  void Tick();
  void Lose(Rank rank, const std::string& reason);

  // Later news reaches the decision if it comes in time. How far the member got must not change.
  Report& report() { return report_; }

  // Set once this member, as coordinator, knows the choice. It has then told everyone.
  const ViewPtr& decision() const { return decision_; }
  // Why this member should give up, if it should.
  std::optional<std::string> Hopeless() const;

 private:
  // One ballot of this member's own.
  struct Campaign {
    Ballot ballot;
    int age = 0;
    std::map<Rank, Report> reports;
    Proposal inherited;  // The highest that any promise had accepted.
    ViewPtr proposed;
    std::set<Rank> accepted;
  };

  void On(const Member& from, const Report& report);
  void On(const Member& from, const Message::Prepare& prepare);
  void On(const Member& from, const Message::Promise& promise);
  void On(const Member& from, const Proposal& proposal);
  void On(const Member& from, const Message::Accepted& accepted);
  void On(const Member& from, const Message::Nack& nack);

  void Send(const Member& to, Message::Body body);
  bool Honour(const Member& from, Ballot ballot);
  void Yield(Ballot ballot);
  void PassOver(Rank rank);
  void ChooseCoordinator();
  void Lead();
  void Solicit();
  bool HeardEnough() const;
  void ProposeIfReady();
  void DecideIfChosen();
  void Gossip();
  bool QuorumLives() const;
  bool IsLost(Rank rank) const { return lost_.contains(rank); }

  const ViewPtr view_;
  const Rank self_;
  const int patience_;
  Outbox& outbox_;
  Report report_;

  Ballot promised_;
  Proposal accepted_;
  std::optional<Campaign> campaign_;
  ViewPtr decision_;

  std::optional<Rank> coordinator_;
  std::set<Rank> lost_;
  std::set<Rank> passed_over_;  // Not fit to coordinate: lost, said to be lost, or too slow.
  int age_ = 0;
  int waited_ = 0;  // For the coordinator.
  int without_quorum_ = 0;
  size_t gossip_;  // The position of the member last asked.
};

}  // namespace ringmend
