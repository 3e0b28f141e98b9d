// Gives each call the same outcome on every member.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "health/membership/view.h"

namespace ringmend {

// The state of the current call. kCommit, kFail and kLeftJob are final.
struct Step {
  enum class Kind : uint8_t {
    kWait,       // Ask again after the next event.
    kRun,        // Restore the input, if it has run before, and run it among `view`.
    kCommit,     // Return its result. `view` has the outcome's members.
    kFail,       // Restore the input and return `view->failure`.
    kNotMember,  // This worker is a learner, or was a learner after it made this subgroup.
    kLeftJob,    // This worker is not a member any more, and the outcome is unknown.
  };
  Kind kind = Kind::kWait;
  Sequence call{};
  ViewPtr view;
};

// Decides when the calls of one group commit on one member. A member is *prepared* for a call when
// it holds the whole result and can still restore its input. The call commits once all are known to
// be prepared, or when a decision's cut includes it.
//
// Events name the epoch in which they happened, and count only while that is the current one.
class Commit {
 public:
  // For a founding member.
  explicit Commit(ViewPtr view);
  // For a learner, whose first call is the sync that `view` commits.
  static Commit Admitted(const ViewPtr& view);

  // Call it only during a call. It returns each kCommit or kFail once.
  Step Next();

  // Whether the member may now tell the others that it is prepared. `learners` is set for a sync
  // that admits some, which only a view change commits. The donor lists those who have its state.
  bool MarkPrepared(Epoch epoch, std::optional<std::vector<Member>> learners);
  // Every member has said that it is prepared. False if the call now needs a decision.
  bool AllPrepared(Epoch epoch);
  // Another member of this epoch knows the outcome of every call up to `call`.
  void SettledElsewhere(Sequence call);

  // The call cannot go on over the present links, so the group needs a decision. Only the first
  // `problem` is kept, and its sequence numbers are ignored.
  void Interrupt(CallReport problem);

  // Ends this member's voting in the epoch, and reports how far it got.
  CallReport Stop();
  // Starts the next epoch, of which this worker is a member.
  void Install(ViewPtr next);
  // Takes the place of Install for a subgroup that the decision left alone.
  void Resume() { stopped_ = false; }

  const View& view() const { return *view_; }
  Sequence settled() const { return settled_; }
  bool interrupted() const { return problem_.interrupted; }
  std::vector<Member> learners() const { return learners_.value_or(std::vector<Member>()); }

 private:
  void Settle(Step::Kind kind, ViewPtr view);

  ViewPtr view_;
  Sequence settled_{};
  bool prepared_ = false;  // For the call after `settled_`.
  bool stopped_ = false;
  CallReport problem_;
  std::optional<std::vector<Member>> learners_;
  // Outcomes that the caller has yet to collect. A late caller can have missed several calls.
  std::deque<Step> outcomes_;
};

}  // namespace ringmend
