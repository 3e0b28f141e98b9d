#include "tests/simulation/judge.h"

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

void Judge::Learned(const Member& member, const ViewPtr& view, Sequence held) {
  // Proposals are adopted unchanged, so one decision is one object.
  if (history_.try_emplace(view->epoch, view).first->second != view) {
    Object(member, absl::StrCat("learnt of a second epoch ", Number(view->epoch)));
  }
  if (view->Has(member) && view->cut > held) {
    Object(member, absl::StrCat("lacks the result of call ", Number(view->cut), ", which stands"));
  }
}

void Judge::Returned(const Member& member, const Step& step, uint64_t result, uint64_t state) {
  auto object = [&](const char* what) {
    Object(member, absl::StrCat("returned ", what, " from call ", Number(step.call)));
  };
  if (step.kind == Step::Kind::kCommit && !IsSync(step.call)) {
    uint64_t sum = 0;
    for (const Member& other : step.view->members) sum += InputOf(other, step.call);
    if (result != sum) object("a wrong sum");
  }
  const Outcome& first = outcomes_.try_emplace(step.call, Outcome{step, state}).first->second;
  if (first.step.kind != step.kind || !SameMembers(*first.step.view, *step.view)) {
    object("an outcome of its own");
  }
  if (first.state != state) object("a state of its own");
}

void Judge::Object(const Member& member, const std::string& text) {
  if (objection_.empty()) objection_ = absl::StrCat("rank ", ToInt(member.rank), " ", text);
}

}  // namespace ringmend::simulation
