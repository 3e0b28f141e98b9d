#include "health/membership/commit.h"

namespace ringmend {

Commit::Commit(ViewPtr view) : view_(std::move(view)), settled_(view_->cut) {}

Commit Commit::Admitted(const ViewPtr& view) {
  Commit commit(view);
  commit.outcomes_.push_back({Step::Kind::kCommit, view->cut, view});
  return commit;
}

Step Commit::Next() {
  if (!outcomes_.empty()) {
    Step outcome = std::move(outcomes_.front());
    outcomes_.pop_front();
    return outcome;
  }
  if (stopped_ || prepared_ || interrupted()) return {};
  return {Step::Kind::kRun, ringmend::Next(settled_), view_};
}

bool Commit::MarkPrepared(Epoch epoch, std::optional<std::vector<Member>> learners) {
  // Once this member has reported, it must not vote for a later call. Otherwise a peer could commit
  // a call that is above the cut.
  if (epoch != view_->epoch || stopped_) return false;
  prepared_ = true;
  learners_ = std::move(learners);
  return true;
}

bool Commit::AllPrepared(Epoch epoch) {
  if (epoch != view_->epoch || !prepared_) return true;
  if (learners_) return false;
  Settle(Step::Kind::kCommit, view_);
  return true;
}

void Commit::SettledElsewhere(Sequence call) {
  if (call > settled_) AllPrepared(view_->epoch);
}

void Commit::Interrupt(CallReport problem) {
  if (interrupted()) return;
  problem_ = std::move(problem);
  problem_.interrupted = true;
}

CallReport Commit::Stop() {
  stopped_ = true;
  CallReport report = problem_;
  report.settled = settled_;
  report.prepared = prepared_ ? ringmend::Next(settled_) : settled_;
  return report;
}

void Commit::Install(ViewPtr next) {
  if (next->cut > settled_) {
    // Others may have returned this call already, with the old members. An admission is the
    // exception, as nobody returns it before the decision.
    Settle(Step::Kind::kCommit, next->AdmitsAnyone() ? next : view_);
  }
  if (!next->failure.ok()) Settle(Step::Kind::kFail, next);
  view_ = std::move(next);
  prepared_ = stopped_ = false;
  problem_ = {};
  learners_.reset();
}

void Commit::Settle(Step::Kind kind, ViewPtr view) {
  settled_ = ringmend::Next(settled_);
  outcomes_.push_back({kind, settled_, std::move(view)});
  prepared_ = false;
}

}  // namespace ringmend
