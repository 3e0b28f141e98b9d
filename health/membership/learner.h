// How a replacement gets into a running job.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "health/membership/view.h"

namespace ringmend {

// A worker that is not a member yet, and has no vote. It follows the job's views and asks each
// epoch's donor for the state.
class Learner {
 public:
  // `view` is any view that a member has served.
  Learner(ViewPtr view, int patience, Outbox& outbox);

  // Its caller is now waiting in sync.
  void Ready();
  void Receive(const Message& message);
  void Tick();

  // Whether to start receiving the state from the donor of `epoch`, in place of any other.
  bool BeginStaging(Epoch epoch);
  // Whether it may tell that donor that it holds all of the state.
  bool FinishStaging(Epoch epoch);

  // The latest view that it knows.
  const ViewPtr& view() const { return view_; }
  // Whether that view admits it, with the state that it holds.
  bool Admitted() const;
  // Why it should give up, if it should.
  std::optional<std::string> Hopeless() const;

 private:
  void SendJoinRequest(const Member& member);

  ViewPtr view_;
  const int patience_;
  Outbox& outbox_;
  bool ready_ = false;
  std::optional<Epoch> staging_;
  bool staged_ = false;
  int unanswered_ = 0;
  int rank_taken_ = 0;  // Ticks for which its rank has belonged to another worker.
  size_t turn_ = 0;
};

// The newcomers that have lately asked a member for the state.
class Waitlist {
 public:
  explicit Waitlist(int patience) : patience_(patience) {}

  // Of two that claim one rank, the first keeps it.
  void Add(const Member& learner);
  void Remove(const Member& learner);
  void Tick();

  // Those whose rank is free in `view`.
  std::vector<Member> For(const View& view) const;

 private:
  struct Entry {
    Member learner;
    int silent = 0;
  };

  const int patience_;
  std::map<Rank, Entry> entries_;
};

}  // namespace ringmend
