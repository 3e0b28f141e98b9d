#include "tests/simulation/checker.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tests/simulation/world.h"

namespace ringmend::simulation {
namespace {

template <typename Id>
uint64_t Number(Id id) {
  return static_cast<uint64_t>(id);
}

bool SameMembers(const View& a, const View& b) {
  return std::ranges::equal(a.members, b.members, &Member::Is);
}

}  // namespace

uint64_t InputOf(const Member& member, Sequence call) {
  return Mix(Number(member.incarnation) << 32 | Number(call));
}

bool IsSync(Sequence call) { return Number(call) % 4 == 0; }
bool NeedsIssuedMembers(Sequence call) { return Number(call) % 4 == 2; }

void Checker::Learned(const Member& member, const ViewPtr& view, Sequence held) {
  // Proposals are adopted unchanged, so one decision is one object.
  if (history_.try_emplace(view->epoch, view).first->second != view) {
    ReportViolation(member, absl::StrCat("learnt of a second epoch ", Number(view->epoch)));
  }
  if (view->Has(member) && view->cut > held) {
    ReportViolation(member,
                    absl::StrCat("lacks the result of call ", Number(view->cut), ", which stands"));
  }
}

void Checker::Returned(const Member& member, const Step& step, bool ran_empty, uint64_t tensor,
                       uint64_t state) {
  auto report = [&](const char* what) {
    ReportViolation(member, absl::StrCat("returned ", what, " from call ", Number(step.call)));
  };
  if (step.kind == Step::Kind::kCommit && !IsSync(step.call) && !ran_empty) {
    uint64_t sum = 0;
    for (const Member& other : step.view->members) sum += InputOf(other, step.call);
    if (tensor != sum) report("a wrong sum");
  } else if (!IsSync(step.call) && tensor != InputOf(member, step.call)) {
    report("a changed input");
  }
  // All simulated callers make the same calls.
  if (step.kind == Step::Kind::kFail && absl::IsFailedPrecondition(step.view->failure))
    report("a mismatch");
  const Outcome& first =
      outcomes_.try_emplace(step.call, Outcome{step, ran_empty, state}).first->second;
  if (first.step.kind != step.kind || first.ran_empty != ran_empty ||
      !SameMembers(*first.step.view, *step.view)) {
    report("an outcome of its own");
  }
  if (first.state != state) report("a state of its own");
}

void Checker::ReportViolation(const Member& member, const std::string& text) {
  if (violation_.empty()) violation_ = absl::StrCat("rank ", ToInt(member.rank), " ", text);
}

}  // namespace ringmend::simulation
